"""What sequences hold, the budget that they share, and the prefix cache."""
