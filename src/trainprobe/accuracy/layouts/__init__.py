"""Comparing a run with one of another parallel layout. Start at comparison.py."""
