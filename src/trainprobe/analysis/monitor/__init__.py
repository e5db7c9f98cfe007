"""Judging a monitored run. Start at analysis.py; live.py is what runs inside the job."""
