"""trainprobe's ConfigChecker takes the same arguments."""

from trainprobe import ConfigChecker

__all__ = ["ConfigChecker"]
