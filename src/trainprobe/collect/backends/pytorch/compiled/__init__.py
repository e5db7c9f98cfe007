"""Evaluating a compiled graph eagerly beside the job, checking its results, and narrowing a miscompilation."""
