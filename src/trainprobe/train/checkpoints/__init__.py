"""Where a training starts, and what it saves: its own checkpoints, and Hugging Face models."""
