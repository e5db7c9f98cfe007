"""Explaining memory: what makes up the peak, what leaks, and what would save the most."""
