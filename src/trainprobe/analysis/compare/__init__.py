"""Aligning two runs, and finding where they diverge."""
