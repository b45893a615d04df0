"""Embedding models and rerankers: texts to rows of tokens, and rows to vectors or scores."""
