"""`make device`: checks trainprobe on a GPU or an NPU, and writes one report. Start at __main__.py."""
