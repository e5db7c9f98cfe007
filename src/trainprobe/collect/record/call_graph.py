"""The part of a step's call graph that is the same in both frameworks."""

from __future__ import annotations

import abc
import collections
import dataclasses
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.record.arguments import Named
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import MAX_CALLS_PER_STEP, SCRIPT, CallRow, Kind, Phase
from trainprobe.store.steps.whole import WholeFiles

_RECENT_TENSORS = 16
_LISTED_RANKS = 8


@dataclasses.dataclass(slots=True)
class Scope:
    """A module call in progress, or the script around them all."""

    row: int = -1
    path: str = ""
    op: str = SCRIPT
    site: Site = NOWHERE
    args: str = "{}"
    keeps_tensors: bool = False
    has_own_code: bool = True  # False for one of the framework's modules, with no hooks
    # What code that is not seen may have read: the module's inputs and weights, and its latest results.
    inputs: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    weights: Callable[[], Named] = list
    recent: collections.deque[int] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT_TENSORS)
    )


class BaseCallGraph(abc.ABC):
    """`globs` choose the modules whose tensors are kept whole. `serialise` makes a file of such tensors."""

    def __init__(self, folder: Folder, level: str, globs: list[str], serialise: Callable[[dict[str, Any]], bytes]):
        self.calls: list[CallRow] = []
        self.folder = folder
        self.whole = WholeFiles(lambda name, data: self.folder.write(name, data, is_private=True), serialise)
        self.sees_calls = level == "api"
        self.scopes = [Scope(keeps_tensors="*" in globs)]
        self.notes: set[str] = set()
        self.kept_calls: set[int] = set()  # those whose tensors and gradients a pre-check keeps whole
        self.micro_step = 0
        self.generators: dict[str, str] = {}  # a hash of each one's state, as the step's first pass begins
        self._globs = globs
        self._launched: collections.Counter[tuple[str, bool]] = collections.Counter()

    @abc.abstractmethod
    def resolve(self, tensors: Named) -> list[int]:
        """The numbers of tensors that are about to be read, with an account of any that are new."""

    @abc.abstractmethod
    def keep(self, number: int, tensor: Any) -> None:
        """Keep the tensor whole, without a loss scale."""

    @property
    def in_script(self) -> bool:
        return len(self.scopes) == 1

    def is_chosen(self, path: str) -> bool:
        """A glob that matches a module also takes the modules inside it."""
        return any(fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}.*") for glob in self._globs)

    def has_work(self) -> bool:
        """False for the few calls between the last optimizer step and the end of the script."""
        return any(call.kind in (Kind.MODULE, Kind.LOSS, Kind.UPDATE, Kind.SAVED) for call in self.calls)

    def check_size(self) -> None:
        if len(self.calls) >= MAX_CALLS_PER_STEP:
            raise OverflowError(f"a step has over {MAX_CALLS_PER_STEP:,} calls; use --level module")

    def move(self, folder: Folder) -> None:
        """The step has been given another number. Whole tensors may have been written already."""
        earlier, self.folder = self.folder, folder
        if earlier.exists() and earlier.path != folder.path:
            earlier.move(folder)

    def draft(self, kind: str, op: str, site: Site, args: str = "{}", phase: str = Phase.FORWARD) -> CallRow:
        scope = self.scopes[-1]
        return CallRow(kind, phase, op, scope.path, scope.row, self.micro_step, site[0], site[1], args)

    def append(self, row: CallRow) -> int:
        self.calls.append(row)
        return len(self.calls) - 1

    def draft_unseen(self, site: Callable[[], Site], also: Iterable[int] = ()) -> CallRow:
        """The enclosing module's own code, which was seen only at its boundaries. It may `also` have read those."""
        scope = self.scopes[-1]
        row = self.draft(Kind.OPAQUE, scope.op, scope.site if scope.site != NOWHERE else site(), scope.args)
        weights, scope.weights = scope.weights(), list
        scope.inputs += zip([name for name, _ in weights], self.resolve(weights), strict=True)
        known = {number for _, number in scope.inputs}
        others = [number for number in dict.fromkeys([*scope.recent, *also]) if number not in known]
        inputs = [*scope.inputs, *((f"recent.{place}", number) for place, number in enumerate(others))]
        row.input_names = [name for name, number in inputs if number >= 0]
        row.inputs = [number for _, number in inputs if number >= 0]
        if not self.sees_calls:
            scope.recent.clear()
        return row

    def close_scope(self, scope: Scope, outputs: Named, numbers: list[int]) -> None:
        while self.scopes.pop() is not scope:
            pass
        self.scopes[-1].recent.extend(number for number in numbers if number >= 0)
        if scope.row >= 0:
            row = self.calls[scope.row]
            row.outputs, row.output_names = numbers, [name or "output" for name, _ in outputs]

    def number_collective(self, ranks: Sequence[int] | str, *, is_direct: bool = False) -> dict[str, Any]:
        """Its group and its place in that group's sequence. Sends and receives have a sequence of their own."""
        if not isinstance(ranks, str):
            is_long = len(ranks) > _LISTED_RANKS
            ranks = f"{ranks[0]}..{ranks[-1]}/{len(ranks)}" if is_long else ",".join(map(str, ranks))
        self._launched[ranks, is_direct] += 1
        return {"group": ranks, "sequence": self._launched[ranks, is_direct] - 1}

    def collective_counts(self) -> dict[str, int]:
        return {group: count for (group, is_direct), count in self._launched.items() if not is_direct}

    def adopt_collective(self, row: CallRow) -> None:
        """One that is waited for outside its module belongs to the module that waits."""
        if row.parent not in (scope.row for scope in self.scopes):
            row.parent = self.scopes[-1].row
