"""The configuration of a PyTorch job."""
