"""What `record` does in any framework."""
