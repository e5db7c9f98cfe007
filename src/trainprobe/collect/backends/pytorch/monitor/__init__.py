"""The monitor in PyTorch. Start at monitor.py."""
