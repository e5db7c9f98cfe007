"""The Python API. It does what the commands do."""
