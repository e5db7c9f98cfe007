"""A profile in the forms that viewers and other tools read."""
