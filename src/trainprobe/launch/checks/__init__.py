"""What is checked before the workers start."""
