"""Headrace, an LLM serving engine."""
