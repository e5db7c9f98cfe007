"""Checking each distinct call against the CPU in higher precision. Start at check.py."""
