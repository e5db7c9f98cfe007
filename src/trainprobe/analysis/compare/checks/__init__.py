"""A folder for each kind of comparison."""
