"""Finding checkpoints, and reading all but their weights' values."""
