"""A check for each kind of comparison. Each holds its own mathematics, and fills in a `Comparison`."""
