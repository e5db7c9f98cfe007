"""What the page can ask. Each answer is a function of a site and of plain parameters, never of a path."""
