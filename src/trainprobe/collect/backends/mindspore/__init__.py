"""Following a MindSpore job."""
