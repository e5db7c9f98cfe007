"""What a failed job leaves behind, and how it is gathered and uploaded."""
