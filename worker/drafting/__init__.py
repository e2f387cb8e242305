"""Speculative decoding: a drafter guesses the next tokens, and the target model checks them.

A draft is accepted only if it equals the token that the target itself samples, so speculation
changes no output. `speculation.py` is the entry point, `policy.py` decides how many drafts to make,
and `ngram.py`, `draft_model.py`, `recurrent_model.py` and `heads/` are the drafters.
"""
