"""How a command finds a running server, and uses its models over HTTP."""
