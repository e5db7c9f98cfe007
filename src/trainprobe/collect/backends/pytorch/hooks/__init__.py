"""From PyTorch's calls to events. Start at `emitter.py`."""
