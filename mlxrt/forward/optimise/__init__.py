"""Changes that only save time: stacked projections and compiled stretches."""
