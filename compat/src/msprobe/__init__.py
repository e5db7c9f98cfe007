"""msprobe's names for trainprobe."""
