"""Two monitored runs, compared. Start at `compare_curves.py`."""
