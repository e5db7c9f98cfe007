"""Fingerprints of PyTorch tensors, computed where the tensor lives. Start at `table.py`."""
