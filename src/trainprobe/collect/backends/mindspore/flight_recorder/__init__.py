"""What a MindSpore worker did last."""
