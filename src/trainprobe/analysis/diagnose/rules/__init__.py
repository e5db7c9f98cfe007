"""The known error messages, each with its cause and remedy."""
