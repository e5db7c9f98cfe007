"""MindSpore Transformers' name for trainprobe's trainer."""
