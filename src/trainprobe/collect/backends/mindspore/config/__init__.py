"""The configuration of a MindSpore job."""
