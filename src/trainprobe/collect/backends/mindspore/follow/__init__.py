"""Leading and following in MindSpore."""
