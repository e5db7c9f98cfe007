"""Curves: of two monitored runs, and the losses of two recorded ones. Start at `compare_curves.py`."""
