"""From logits to tokens, on the device or on the host."""
