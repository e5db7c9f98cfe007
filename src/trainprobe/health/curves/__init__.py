"""Two monitored runs, compared. Start at comparison.py."""
