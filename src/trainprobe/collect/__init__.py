"""Collectors: the code that runs inside the training process."""
