"""Requests and batches of an inference service."""
