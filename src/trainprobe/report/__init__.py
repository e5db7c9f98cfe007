"""Findings and tables, as terminal text and as files."""
