"""Checking the ranks of one run against each other."""
