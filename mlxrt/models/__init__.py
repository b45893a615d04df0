"""Model files of our own, for what mlx-lm lacks. They follow its conventions."""
