"""The worker process: weights, KV memory, rows, sampling and grammar matchers."""
