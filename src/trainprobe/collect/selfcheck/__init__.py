"""Rerunning a job's model on its own batch in ways that must agree, in either framework."""
