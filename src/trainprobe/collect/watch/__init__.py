"""What a monitored rank tells its watchers, and what they may ask of it."""
