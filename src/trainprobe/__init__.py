"""Find where and why a training job goes wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.version import __version__

__all__ = [
    "ConfigChecker",
    "Finding",
    "Trainer",
    "TrainprobeError",
    "__version__",
    "compare",
    "load_batch",
    "monitor",
    "overflow",
    "precheck",
    "record",
    "reference",
    "save",
]

if TYPE_CHECKING:
    from trainprobe.api.compare import compare
    from trainprobe.api.monitor import load_batch, monitor
    from trainprobe.api.overflow import overflow
    from trainprobe.api.precheck import precheck, reference
    from trainprobe.api.record import record, save
    from trainprobe.configcheck.checker import ConfigChecker
    from trainprobe.errors import TrainprobeError
    from trainprobe.findings import Finding
    from trainprobe.train.trainer import Trainer

_HOMES = {
    "ConfigChecker": "configcheck.checker",
    "Finding": "findings",
    "Trainer": "train.trainer",
    "TrainprobeError": "errors",
    "compare": "api.compare",
    "load_batch": "api.monitor",
    "monitor": "api.monitor",
    "overflow": "api.overflow",
    "precheck": "api.precheck",
    "record": "api.record",
    "reference": "api.precheck",
    "save": "api.record",
}


def __getattr__(name: str) -> Any:
    # Lazy, because every Python process of a recorded job imports this package at start-up.
    if name not in __all__:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainprobe.{_HOMES[name]}"), name)
