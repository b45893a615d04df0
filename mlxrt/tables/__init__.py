"""`generate --batch`: a request for each row of a file."""
