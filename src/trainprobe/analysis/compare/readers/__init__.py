"""Opening what `compare` was given: a file for each kind of input. Start at `subjects.py`."""
