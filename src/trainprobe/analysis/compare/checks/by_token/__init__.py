"""Generation against the training pass over the same tokens."""
