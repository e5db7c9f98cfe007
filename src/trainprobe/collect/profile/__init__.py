"""Profiling chosen steps, in any framework."""
