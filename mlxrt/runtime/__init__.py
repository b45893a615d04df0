"""The backend in this process. Its code runs on the caller's thread."""
