"""The release, apart from `__init__` so that the lowest layers can import it."""

__version__ = "0.1.0"
