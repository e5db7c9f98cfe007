"""PyTorch's half of `selfcheck`."""
