"""The entry points of PyTorch that are wrapped. Start at `interceptors.py`."""
