"""Watching a running job: its ranks' pulses, the detectors, the metrics server, and requests."""
