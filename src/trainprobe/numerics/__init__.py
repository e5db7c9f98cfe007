"""Dtypes, fingerprints, marginals and sharding."""
