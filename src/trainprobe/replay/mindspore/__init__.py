"""Making a recorded MindSpore call again."""
