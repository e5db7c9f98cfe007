"""PyTorch's pickles as plain data. Nothing that one names is imported or called: a listed name gets a stand-in."""

from __future__ import annotations

import dataclasses
import pickle
import re
from collections.abc import Callable, Iterable
from typing import IO, Any

from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.stored import MAX_ENTRIES, MAX_INDEX_BYTES

_MAX_OPCODES = 25 * MAX_ENTRIES
_MAX_KEY_LENGTH = 16
_SAVE_PLAIN_TENSORS = "save plain tensors, as in torch.save(model.state_dict(), PATH)"

_STORAGES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64", "Int": "int32",
    "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128", "Untyped": "uint8",
}  # fmt: skip
_DTYPE = re.compile(r"torch\.(bool|(?:b?float|u?int|complex)\d\w*)")
_STORAGE = re.compile(r"torch\.(?:cuda\.|storage\.)?(\w+)Storage")
# What checkpoints hold beside their tensors.
_RECORDS = re.compile(
    r"argparse\.Namespace|(__builtin__|builtins)\.(set|frozenset|complex|bytes|bytearray)|_codecs\.encode"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|pathlib\.(_local\.)?\w*Path|torch\.(device|Tensor|serialization\._get_layout)"
    r"|torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo)"
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Storage:
    key: str
    dtype: str
    count: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class View:
    """A tensor, as part of a storage."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Record:
    """Any object that is not a tensor or a container."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state dict has the versions of its modules as an attribute."""


class _Nested(tuple[Any, ...]):
    """A few bytes can nest a tuple so that hashing or printing it never ends, or overflows the stack."""

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return "(...)"


def _safe_tuple(items: Iterable[Any]) -> tuple[Any, ...]:
    found = tuple(items)
    return _Nested(found) if len(found) > _MAX_KEY_LENGTH or any(isinstance(item, tuple) for item in found) else found


class _Budgeted:
    """A file that gives no more than a pickle may hold, whatever length that claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._left = file, MAX_INDEX_BYTES

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"its pickle is larger than {MAX_INDEX_BYTES >> 20} MiB")

    def read(self, size: int) -> bytes:
        self._spend(size)
        return self._file.read(size)

    def readline(self) -> bytes:
        line = self._file.readline(self._left + 1)
        self._spend(len(line))
        return line


def _guarded(opcode: int, load: Callable[[Any], None]) -> Callable[[Any], None]:
    makes_tuple = bytes([opcode]) in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET)

    def guarded(reader: Any) -> None:
        reader.opcodes += 1
        if reader.opcodes > _MAX_OPCODES:
            raise ValueError(f"its pickle has over {_MAX_OPCODES:,} instructions")
        if opcode == pickle.BYTEARRAY8[0]:  # which would fill all the memory that it claims
            reader.load_binbytes8()
        else:
            load(reader)
        if makes_tuple:
            reader.stack[-1] = _safe_tuple(reader.stack[-1])

    return guarded


def _view(storage: Storage, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> View:
    return View(storage, offset, _safe_tuple(shape), _safe_tuple(strides), dtype or storage.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Dict,
    "collections.Counter": _Dict,
    "torch.Size": _safe_tuple,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": lambda *words: _view(*words[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *words: _view(*(*words[:4], words[6])),
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *words: _view(*words[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, words, state: rebuild(*words),
}


class Reader(pickle._Unpickler):  # the C one allocates as much as a damaged index asks for
    """The one unpickler for files that we did not write. Without `stand_ins` it refuses every class and function."""

    dispatch = {code: _guarded(code, load) for code, load in pickle._Unpickler.dispatch.items()}  # noqa: RUF012

    def __init__(self, file: IO[bytes], path: str, stand_ins: bool = True, remedy: str = _SAVE_PLAIN_TENSORS) -> None:
        super().__init__(_Budgeted(file), encoding="latin1")
        self.opcodes = 0
        self._path, self._has_stand_ins, self._remedy = path, stand_ins, remedy
        self._records = type("Record", (Record,), {})  # a pickle can change the classes that it is given
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if self._has_stand_ins and (found := self._stand_in(full)):
            return found
        raise TrainprobeError(
            f"{self._path} holds a {full[:80]!r}, which only running its pickle could build; {self._remedy}"
        )

    def _stand_in(self, full: str) -> Any:
        if function := _FUNCTIONS.get(full):
            return lambda *words: function(*words)
        if _RECORDS.fullmatch(full):
            return self._records
        if match := _DTYPE.fullmatch(full):
            return match[1]
        return (match := _STORAGE.fullmatch(full)) and _STORAGES.get(match[1])

    def persistent_load(self, identity: Any) -> Storage:
        _, dtype, key, _, count, *_ = identity
        if not isinstance(key, str):
            raise ValueError("its pickle cannot be read")
        return self.storages.setdefault(key, Storage(key, dtype, count))

    def next_object(self) -> Any:
        try:
            return self.load()
        except (pickle.UnpicklingError, KeyError, AssertionError) as error:
            raise ValueError("its pickle cannot be read") from error
