"""Every threshold of the comparison."""

from __future__ import annotations

DEFAULT_TOLERANCE = 5e-7
