"""The monitor in MindSpore. Start at monitor.py."""
