"""What the rules share."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator
from typing import Any

from trainprobe.analysis.monitor.layers import Order
from trainprobe.findings import Finding
from trainprobe.store.run.metrics import Frame

_LISTED = 20


class Rule(abc.ABC):
    def __init__(self, order: Order) -> None:
        self.order = order
        self._suspects: set[str] = set()
        self._reported: set[str] = set()

    @abc.abstractmethod
    def check(self, frame: Frame) -> Iterator[Finding]: ...

    def twice_running(self, suspects: Iterable[str]) -> list[str]:
        """Those that were suspects in the last sample too."""
        names, earlier = list(suspects), self._suspects
        self._suspects = set(names)
        return [name for name in names if name in earlier]

    def is_news(self, names: list[str]) -> bool:
        """One finding stands for a lasting fault, however many layers it goes on to reach."""
        is_new = bool(names) and self._reported.isdisjoint(names)
        self._reported.update(names)
        return is_new


def fault(frame: Frame, code: str, message: str, advice: str, module: str | None, **evidence: Any) -> Finding:
    listed = {key: value[:_LISTED] if isinstance(value, list) else value for key, value in evidence.items()}
    return Finding("error", code, message, advice, step=frame.step, module=module, evidence=listed)
