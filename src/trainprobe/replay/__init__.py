"""Running a recorded call again."""
