"""PyTorch's pickles as plain data. Nothing that one names is imported or called: a listed name gets a stand-in."""

from __future__ import annotations

import dataclasses
import pickle
import re
from collections.abc import Callable
from typing import IO, Any

from trainprobe.errors import TrainprobeError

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


@dataclasses.dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    count: int


@dataclasses.dataclass(frozen=True)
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


def _view(storage: Storage, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> View:
    return View(storage, offset, tuple(shape), tuple(strides), dtype or storage.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Dict,
    "collections.Counter": _Dict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": lambda *words: _view(*words[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *words: _view(*(*words[:4], words[6])),
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *words: _view(*words[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, words, state: rebuild(*words),
}


class Reader(pickle._Unpickler):  # the C one allocates as much as a damaged index asks for
    def __init__(self, file: IO[bytes], path: str) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self._records = type("Record", (Record,), {})  # a pickle can change the classes that it is given
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if function := _FUNCTIONS.get(full):
            return lambda *words: function(*words)
        if _RECORDS.fullmatch(full):
            return self._records
        if match := _DTYPE.fullmatch(full):
            return match[1]
        if (match := _STORAGE.fullmatch(full)) and match[1] in _STORAGES:
            return _STORAGES[match[1]]
        raise TrainprobeError(
            f"{self._path} holds a {full[:80]!r}, which only running its pickle could build; save plain tensors, "
            "as in torch.save(model.state_dict(), PATH)"
        )

    def persistent_load(self, identity: Any) -> Storage:
        _, dtype, key, _, count, *_ = identity
        return self.storages.setdefault(key, Storage(key, dtype, count))

    def next_object(self) -> Any:
        try:
            return self.load()
        except (pickle.UnpicklingError, KeyError, AssertionError) as error:
            raise ValueError("its pickle cannot be read") from error
