"""Small parts that any package may use."""
