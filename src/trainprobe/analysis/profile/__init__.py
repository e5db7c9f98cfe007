"""Reading traces, finding where the time goes, and saying what to fix first."""
