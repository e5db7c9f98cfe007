"""Reading logs: their lines, prefixes, ranks and tracebacks."""
