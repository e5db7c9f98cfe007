"""Planted faults and healthy pairs in transformers' models. The benchmarks score msprobe on the same."""
