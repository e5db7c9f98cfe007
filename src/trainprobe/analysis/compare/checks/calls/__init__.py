"""Two runs of one layout, call by call. Start at `compare_runs.py`."""
