"""What is not supported is refused by name, and never ignored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from trainprobe import TrainprobeError


def unsupported(what: str, remedy: str = "remove it") -> TrainprobeError:
    return TrainprobeError(f"{what} is not supported by trainprobe-compat; {remedy}")


def refuse_given(function: str, /, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise unsupported(f"the argument {name} of {function}")


def refusing(module: str, names: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, for the names that the original has."""

    def __getattr__(name: str) -> NoReturn:
        if name in names.split():
            raise unsupported(f"{module}.{name}", "remove its import")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return __getattr__
