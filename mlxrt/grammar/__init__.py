"""Schemas, regexes, grammars and labels, as masks on the next token."""
