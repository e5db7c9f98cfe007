"""What a launched worker tells its launcher, in any framework."""
