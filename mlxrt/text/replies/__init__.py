"""Tokens to text, reasoning and tool calls."""
