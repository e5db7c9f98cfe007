"""Find where and why a training job goes wrong."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trainprobe.version import __version__

__all__ = [
    "ConfigChecker",
    "Finding",
    "Record",
    "Trainer",
    "TrainprobeError",
    "__version__",
    "analyze",
    "compare",
    "explain_memory",
    "explain_selfcheck",
    "load_batch",
    "mark",
    "memory",
    "monitor",
    "overflow",
    "precheck",
    "profile",
    "record",
    "records",
    "reference",
    "save",
    "selfcheck",
    "span",
    "subscribe",
]

if TYPE_CHECKING:
    from trainprobe.analysis.profile.exports.records import Record
    from trainprobe.api.analyze import analyze
    from trainprobe.api.collecting import explain_memory, load_batch, memory, monitor, profile, record, save
    from trainprobe.api.compare import compare
    from trainprobe.api.config_checker import ConfigChecker
    from trainprobe.api.overflow import overflow
    from trainprobe.api.precheck import precheck, reference
    from trainprobe.api.records import records, subscribe
    from trainprobe.api.selfcheck import explain_selfcheck, selfcheck
    from trainprobe.collect.profile.profiler import mark, span
    from trainprobe.errors import TrainprobeError
    from trainprobe.findings import Finding
    from trainprobe.train.trainer import Trainer

_HOMES = {
    "ConfigChecker": "api.config_checker",
    "Finding": "findings",
    "Record": "analysis.profile.exports.records",
    "Trainer": "train.trainer",
    "TrainprobeError": "errors",
    "analyze": "api.analyze",
    "compare": "api.compare",
    "explain_memory": "api.collecting",
    "explain_selfcheck": "api.selfcheck",
    "load_batch": "api.collecting",
    "mark": "collect.profile.profiler",
    "memory": "api.collecting",
    "monitor": "api.collecting",
    "overflow": "api.overflow",
    "precheck": "api.precheck",
    "profile": "api.collecting",
    "record": "api.collecting",
    "records": "api.records",
    "reference": "api.precheck",
    "save": "api.collecting",
    "selfcheck": "api.selfcheck",
    "span": "collect.profile.profiler",
    "subscribe": "api.records",
}


def __getattr__(name: str) -> Any:
    # Lazy, because every Python process of a recorded job imports this package at start-up.
    if name not in __all__:
        raise AttributeError(f"module 'trainprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trainprobe.{_HOMES[name]}"), name)
