"""The ops of encoders and vision towers: LayerNorm, exact GELU, and attention with no KV cache."""
