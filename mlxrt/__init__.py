"""An LLM runtime on MLX that serves many conversations in one forward pass."""
