"""The families in which some layers keep a recurrent state in place of a KV cache."""
