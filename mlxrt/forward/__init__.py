"""The packed pass over mlx-lm's models: the only room that knows their insides."""
