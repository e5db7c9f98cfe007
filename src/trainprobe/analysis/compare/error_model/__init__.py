"""The error that a healthy call puts out, given the errors that came in. Start at `side.py`."""
