"""Collecting the configurations of two environments, and comparing them."""
