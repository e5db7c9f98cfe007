"""A file for each item of a configuration."""
