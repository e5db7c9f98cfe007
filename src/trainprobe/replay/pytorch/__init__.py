"""Making a PyTorch call again."""
