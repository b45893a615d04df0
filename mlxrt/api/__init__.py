"""What callers and a backend exchange: plain data, and no MLX."""
