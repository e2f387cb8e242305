"""The HTTP routes of pooling models: embeddings, reranking, scores and classification."""
