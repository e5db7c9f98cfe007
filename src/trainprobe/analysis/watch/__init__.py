"""Watching a running job: its ranks' heartbeats, the detectors, the metrics server, and requests."""
