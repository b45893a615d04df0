"""One model split over several processes: rank 0 decides, and the others repeat its calls."""
