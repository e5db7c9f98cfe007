"""The vendors' formats, each read into the one event table."""
