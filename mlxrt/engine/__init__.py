"""Sessions, the packed step, and the loop that schedules requests onto it."""
