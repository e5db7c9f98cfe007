"""What each command prints on the terminal."""
