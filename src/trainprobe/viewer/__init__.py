"""The page: what it is told, and the three ways it reaches a browser."""
