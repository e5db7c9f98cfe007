"""Tracing a NaN or an infinity to the call that made it. Start at `tracing.py`."""
