"""Comparing a run with one of another parallel layout. Start at `compare_layouts.py`."""
