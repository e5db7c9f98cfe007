"""Comparing two checkpoints, tensor by tensor. Start at comparison.py."""
