"""Collecting a job's configuration, in any framework."""
