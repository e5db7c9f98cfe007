"""Taking fingerprints where a tensor lives, in either framework. Start at `table.py`."""
