"""Tracking memory, in any framework."""
