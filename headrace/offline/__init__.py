"""Provides `LLM`, which runs scripts that were written for vLLM's offline API."""
