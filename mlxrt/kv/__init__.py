"""What sessions remember: storage, snapshots, the prefix index and files."""
