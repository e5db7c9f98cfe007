"""The MindSpore back end, in PyNative mode. Start at loop.py."""
