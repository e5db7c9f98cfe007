"""Working out what a bash script would launch. Start at `interpreter.py`."""
