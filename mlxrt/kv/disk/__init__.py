"""KV in files: the format, the folder, and the prefixes that it holds."""
