"""The memory of a MindSpore job."""
