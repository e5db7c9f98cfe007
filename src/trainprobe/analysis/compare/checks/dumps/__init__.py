"""Comparing two of msprobe's dumps. Start at `compare_dumps.py`."""
