"""A way into every backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Engine:
    """Stands in for the autograd engine, which every form of backward() and grad() goes through."""

    def __init__(self, engine: Any, backward: Callable[..., Any]) -> None:
        self._engine = engine
        self._backward = backward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return self._engine.run_backward(**kwargs)
        return self._backward(self._engine.run_backward, *args, **kwargs)
