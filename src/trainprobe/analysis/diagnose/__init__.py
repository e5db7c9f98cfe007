"""From logs and records to the rank that failed first, and why. Start at `verdict.py`."""
