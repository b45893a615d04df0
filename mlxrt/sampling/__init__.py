"""From logits to tokens: settings, device and host samplers, and grammars."""
