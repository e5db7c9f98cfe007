"""The verdict of `selfcheck`, from what each rank found."""
