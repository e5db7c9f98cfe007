"""Measurements behind docs/figures.md. Run them with `make benchmarks`."""
