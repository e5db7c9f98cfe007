"""What stands between a CUDA project and another device, and the edits that remove it."""
