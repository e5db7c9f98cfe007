"""What could be made faster, and by how much."""
