"""Comparing two of msprobe's dumps. Start at comparison.py."""
