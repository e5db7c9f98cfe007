"""The token trace, which `compare --by-token` reads."""
