"""The ops that only encoders use: LayerNorm, exact GELU, and attention with no KV cache."""
