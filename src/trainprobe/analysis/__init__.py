"""What reads stored files and gives findings. It imports no framework, and nothing of `collect/`."""
