"""The PyTorch back end. Start at loop.py."""
