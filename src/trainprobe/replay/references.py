"""References that users register, and their way into the pre-check's processes. They never travel in a run."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import dataclasses
import importlib
import io
import marshal
import os
import pickle
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any

from trainprobe.errors import TrainprobeError, notify
from trainprobe.replay.process import describe

# A private folder of the `trainprobe precheck` that started this job.
HANDOVER_VARIABLE = "TRAINPROBE_REFERENCES"
Reference = Callable[..., Any]
_registered: dict[str, Reference] = {}


def register(operator: Any, function: Reference) -> None:
    if not _registered and (folder := os.environ.get(HANDOVER_VARIABLE)):
        atexit.register(_hand_over, folder)  # by then, the functions that it calls are defined too
    _registered[name_of(operator)] = function


def name_of(operator: Any) -> str:
    """As the recorder names it."""
    if isinstance(operator, type):
        return f"{operator.__module__}.{operator.__qualname__}"
    packet = getattr(operator, "overloadpacket", operator)
    name = getattr(packet, "_qualified_op_name", None) or getattr(operator, "_qualname", operator)
    if not isinstance(name, str) or not ("." in name or "::" in name):
        raise TrainprobeError(
            f"cannot register a reference for {operator!r}; give the name that the pre-check's table shows"
        )
    return f"torch.ops.{name.replace('::', '.')}" if "::" in name else name


@dataclasses.dataclass
class Sources:
    """Where the references of one pre-check come from."""

    files: list[str] = dataclasses.field(default_factory=list)
    packed: list[bytes] = dataclasses.field(default_factory=list)

    def load(self) -> dict[str, Reference]:
        references = {}
        for data in self.packed:
            try:
                references.update(pickle.loads(data))
            except Exception as error:
                raise TrainprobeError(
                    f"cannot load a registered reference ({describe(error)}); put it in a file for --references"
                ) from error
        for path in self.files:
            sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
            try:
                runpy.run_path(path, run_name=os.path.splitext(os.path.basename(path))[0])
            except (Exception, SystemExit) as error:
                raise TrainprobeError(f"cannot run {path} ({describe(error)}); correct it") from error
        if self.files and not _registered:
            raise TrainprobeError(f"{self.files[0]} registers nothing; use @trainprobe.reference(NAME) in it")
        return references | _registered


def pack_registered() -> list[bytes]:
    """By value: importing their module would run the job's script, or install its patches."""
    packed = []
    for name, function in _registered.items():
        buffer = io.BytesIO()
        try:
            _ByValue(buffer, getattr(function, "__module__", "")).dump({name: function})
            packed.append(buffer.getvalue())
        except Exception as error:
            notify(f"cannot copy the reference for {name} ({describe(error)}); put it in a file for --references")
    return packed


def _hand_over(folder: str) -> None:
    with contextlib.suppress(OSError):
        for number, data in enumerate(pack_registered()):
            with open(os.path.join(folder, f"{os.getpid()}.{number}"), "wb") as file:
                file.write(data)


class _ByValue(pickle.Pickler):
    def __init__(self, file: io.BytesIO, home: str) -> None:
        super().__init__(file)
        self._homes = (home, "__main__")

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type) and value.__module__ == "__main__":
            raise TypeError(f"it uses the script's class {value.__name__}")
        if not isinstance(value, types.FunctionType) or value.__module__ not in self._homes:
            return NotImplemented
        used = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        state = used, cells, value.__defaults__, value.__kwdefaults__
        return _empty_function, (marshal.dumps(value.__code__),), state, None, None, _fill_function


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _empty_function(data: bytes) -> types.FunctionType:
    code = marshal.loads(data)
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, {"__builtins__": builtins}, closure=cells)


def _fill_function(function: types.FunctionType, state: Any) -> None:
    used, contents, function.__defaults__, function.__kwdefaults__ = state
    function.__globals__.update(used)
    for cell, content in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = content
