"""What msprobe has for both frameworks."""
