"""The HTTP server: three dialects over one request type and one event stream."""
