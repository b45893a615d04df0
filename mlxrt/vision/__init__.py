"""Images to spans of embeddings."""
