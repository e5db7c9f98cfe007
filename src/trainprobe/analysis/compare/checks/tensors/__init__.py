"""Comparing two checkpoints, tensor by tensor. Start at `compare_checkpoints.py`."""
