"""What sequences remember: slabs, snapshots and the prefix index."""
