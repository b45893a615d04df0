"""Translations between each HTTP API and the server's own jobs and chunks."""
