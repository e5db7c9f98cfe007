"""The entry points of MindSpore that are wrapped. Start at `interceptors.py`."""
