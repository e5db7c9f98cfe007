"""What a PyTorch worker did last."""
