"""What the APIs share, and the routes that belong to several or to none."""
