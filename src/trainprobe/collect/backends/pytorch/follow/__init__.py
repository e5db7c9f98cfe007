"""Leading and following in PyTorch."""
