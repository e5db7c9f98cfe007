"""Which steps, modules, weights and calls of two runs correspond."""
