"""Tracking the memory of a PyTorch job."""
