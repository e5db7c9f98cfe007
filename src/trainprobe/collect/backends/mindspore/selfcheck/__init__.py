"""MindSpore's half of `selfcheck`."""
