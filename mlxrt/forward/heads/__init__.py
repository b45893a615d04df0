"""Trained drafters: small heads that guess ahead from the hidden states of a model."""
