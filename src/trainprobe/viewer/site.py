"""One or two paths, and the answers that the page gets about them."""

from __future__ import annotations

import collections
import importlib
import inspect
import json
import pathlib
import threading
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from trainprobe.analysis.compare.thresholds import DEFAULT_TOLERANCE
from trainprobe.errors import TrainprobeError
from trainprobe.findings import strict_json
from trainprobe.store import cache
from trainprobe.viewer.inputs import Data, Input, examine

if TYPE_CHECKING:
    from trainprobe.analysis.compare.options import Options

T = TypeVar("T")
# Each answer's module. They are imported when asked, since a cached answer needs none of them.
_KEPT = {
    "analysed": "overview",
    "graph": "graph",
    "nodes": "graph",
    "timeline": "timeline",
    "operators": "profiles",
    "shapes": "profiles",
    "cluster": "profiles",
    "schedule": "profiles",
    "service": "profiles",
    "memory": "memory",
    "health": "health",
    "heat": "health",
    "against": "health",
    "ranks": "health",
    "tokens": "tokens",
    "checks": "checks",
    "experts": "experts",
    "configuration": "configuration",
    "failure": "failure",
}
_FRESH = {
    **dict.fromkeys(("overview", "findings"), "overview"),
    **dict.fromkeys(("tracks", "slices", "event", "event_at", "totals", "search"), "timeline"),
    "live": "live",
}
ANSWERS = _KEPT | _FRESH
_WORTH_KEEPING_BYTES = 1 << 20
_REMEMBERED = 4  # of each kind; a step of a million calls takes 0.5 GB


class Site:
    """With two paths that hold the same kind of data, the first is the benchmark."""

    def __init__(
        self,
        paths: Sequence[str],
        *,
        mapping: str | None = None,
        tolerance: float = DEFAULT_TOLERANCE,
        known: Data | None = None,
        offset: int | None = None,
        exact: bool = False,
        by_token: bool = False,
    ) -> None:
        """`known` is what the paths hold, if the caller has read them. The rest are options of `compare`."""
        self.paths, self.tolerance, self.offset = list(paths), tolerance, offset
        self.exact, self.by_token, self._known = exact, by_token, known
        self.inputs = self._examine()
        if by_token and not all(Data.TOKENS in given.data for given in self.inputs):
            raise TrainprobeError("--by-token needs recorded runs; use `trainprobe record`")
        self.mapping = None
        if mapping is not None:
            from trainprobe.analysis.compare.align.mapping import read_mapping

            self.mapping = read_mapping(mapping)
        self._lock = threading.Lock()
        self._memory: dict[str, dict[Hashable, _Once]] = collections.defaultdict(dict)

    def _examine(self) -> list[Input]:
        inputs = [examine(path, self._known) for path in self.paths]
        recorded = [given for given in inputs if Data.RECORDING in given.data]
        for given in recorded:
            if self.by_token:
                given.data.add(Data.TOKENS)  # if it has no trace, the comparison says why
            elif len(recorded) == 2:
                given.data.discard(Data.TOKENS)  # two runs are compared by their calls
        return inputs

    def refresh(self) -> None:
        """A running job adds files."""
        inputs = self._examine()
        if inputs != self.inputs:
            self.inputs, self._memory = inputs, collections.defaultdict(dict)

    def options(self) -> Options:
        from trainprobe.analysis.compare.options import Options
        from trainprobe.common.pools import local_pool

        return Options(self.tolerance, self.mapping, local_pool, None, True, self.exact, self.offset)

    def having(self, data: Data) -> list[Input]:
        return [given for given in self.inputs if data in given.data]

    def path_of(self, data: Data, side: str = "target") -> str:
        if not (found := self.having(data)):
            raise TrainprobeError(f"the given paths hold no {data.name.lower()}; go back to the findings")
        return found[0 if side == "bench" else -1].path

    def remember(self, kind: str, key: Hashable, compute: Callable[[], T], *, most: int = _REMEMBERED) -> T:
        """Requests that need the same thing wait for one another."""
        with self._lock:
            known = self._memory[kind]
            once = known[key] = known.pop(key) if key in known else _Once()
            while len(known) > most:
                del known[next(iter(known))]
        return typing.cast(T, once.get(compute))

    def answer(self, name: str, query: Mapping[str, object] = {}) -> bytes:
        words = {key: str(value) for key, value in sorted(query.items())}
        if name in _FRESH:
            return self._work_out(name, words)
        return self.remember(f"answer {name}", repr(words), lambda: self._cached(name, words))

    def ask(self, name: str, **query: object) -> Any:
        return json.loads(self.answer(name, query))

    def cache_path(self, *key: object) -> pathlib.Path | None:
        """None where the work is quicker than its file."""
        if sum(given.size for given in self.inputs) < _WORTH_KEEPING_BYTES:
            return None
        held = [(given.path, given.stamp) for given in self.inputs]
        options = self.mapping, self.tolerance, self.offset, self.exact, self.by_token
        return cache.path_for((held, options, cache.code_version(""), key), ".answer")

    def _cached(self, name: str, query: dict[str, str]) -> bytes:
        if content := cache.kept(path := self.cache_path(name, query)):
            return bytes(content)
        answer = self._work_out(name, query)
        cache.keep(path, lambda partial: partial.write_bytes(answer))
        if path and name == "analysed":
            cache.prune()
        return answer

    def _work_out(self, name: str, query: dict[str, str]) -> bytes:
        function = getattr(importlib.import_module(f"trainprobe.viewer.answers.{ANSWERS[name]}"), name)
        try:
            types = typing.get_type_hints(function)
            arguments = {key: msgspec.convert(text, types[key], strict=False) for key, text in query.items()}
            inspect.signature(function).bind(self, **arguments)
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise TrainprobeError(f"this URL is not valid ({error}); go back to the findings") from error
        return _encoded(function(self, **arguments))


class _Once:
    def __init__(self) -> None:
        self._lock, self._result = threading.Lock(), list[Any]()

    def get(self, compute: Callable[[], Any]) -> Any:
        with self._lock:
            if not self._result:
                self._result.append(compute())
            return self._result[0]


def _encoded(answer: Any) -> bytes:
    """What is not finite becomes null."""
    try:
        return msgspec.json.encode(answer)
    except UnicodeError:  # a path that is not UTF-8
        return json.dumps(strict_json(answer), default=vars).encode()


def one_of(value: T, choices: Sequence[T], what: str) -> T:
    if value not in choices:
        raise TrainprobeError(f"there is no {what} {str(value)[:60]}; choose another")
    return value
