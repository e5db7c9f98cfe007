"""One trace as a table of events, and what the events mean."""
