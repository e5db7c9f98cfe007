"""Recording the calls inside compiled code."""
