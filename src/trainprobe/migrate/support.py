"""What a release of torch_npu supports, from the table that scripts/make_support_table.py makes."""

from __future__ import annotations

import dataclasses
import functools
import importlib.resources
from typing import NamedTuple

from trainprobe.errors import TrainprobeError


class Api(NamedTuple):
    is_supported: bool
    dtypes: tuple[str, ...]  # empty where the vendor names none
    limits: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Release:
    letter: str
    version: str
    pytorch: str
    pages: str

    @property
    def tag(self) -> str:
        return f"v{self.version}-pytorch{self.pytorch}"

    @property
    def source(self) -> str:
        return f"https://github.com/Ascend/pytorch/tree/{self.pages}"

    def api(self, name: str) -> Api | None:
        apis = _apis(self.letter)
        return apis.get(name) or apis.get(_short(name))

    def defines(self, name: str) -> bool:
        """A name below `torch_npu.`, or an environment variable."""
        return name in _names(self.letter)


def releases() -> list[Release]:
    return [Release(*row) for row in _rows()["release"]]


def choose_release(wanted: str | None) -> Release:
    """By its tag, its version or its PyTorch version: the newest that fits, and a beta only if nothing else does."""
    word = (wanted or "").strip().lower().removeprefix("v")
    fitting = [
        release
        for release in releases()
        if word in ("", release.tag[1:], release.version, release.pytorch, release.pytorch.rpartition(".")[0])
    ]
    if not fitting:
        choices = ", ".join(release.tag for release in releases())
        raise TrainprobeError(f"there is no support table for torch_npu {wanted}; choose one of {choices}")
    return ([release for release in fitting if "beta" not in release.version] or fitting)[-1]


@functools.cache
def _rows() -> dict[str, list[list[str]]]:
    rows: dict[str, list[list[str]]] = {}
    for line in importlib.resources.files("trainprobe.migrate").joinpath("support.tsv").read_text().splitlines()[1:]:
        kind, *cells = line.split("\t")
        rows.setdefault(kind, []).append(cells)
    return rows


@functools.cache
def _apis(letter: str) -> dict[str, Api]:
    apis = {}
    for letters, name, status, *rest in _rows()["api"]:
        if letter in letters:
            dtypes, limits = (tuple(filter(None, cell.split(","))) for cell in [*rest, "", ""][:2])
            apis[name] = Api(status == "yes", dtypes, limits)
    return {_short(name): api for name, api in apis.items()} | apis


def _short(name: str) -> str:
    """A class has several paths, such as torch.optim.AdamW and torch.optim.adamw.AdamW."""
    parts = name.split(".")
    is_class = len(parts) > 3 and parts[-1][:1].isupper() and parts[1] in ("nn", "optim", "utils", "amp")
    return ".".join([*parts[:2], parts[-1]]) if is_class else name


@functools.cache
def _names(letter: str) -> frozenset[str]:
    return frozenset(name for letters, name in _rows()["name"] + _rows()["variable"] if letter in letters)
