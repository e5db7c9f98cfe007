"""The error of each token at each point of the model that both sides have."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.checks.by_token.sequences import Pair, Place, Sequence
from trainprobe.common.module_paths import owner_of
from trainprobe.numerics import dtypes
from trainprobe.numerics.fingerprint import WIDTH
from trainprobe.store.run.token_trace import CHOICE, DRAW, TOKEN, Model, Pass, Point

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
_WRAPPERS = 4  # names that may stand before a model's own, such as `base_model.model`
_PAIRING_TOKENS = 256
_NEAREST = 24  # of the points that may be one's counterpart


class Side:
    """The paired tokens as generation has them, or training."""

    def __init__(self, sequence: Sequence, places: list[Place]) -> None:
        self.process, self.model, self.header = sequence.process, sequence.model, sequence.header
        by_pass: dict[int, tuple[Pass, list[int], list[int]]] = {}
        for number, (own, row) in enumerate(places):
            _, numbers, rows = by_pass.setdefault(id(own), (own, [], []))
            numbers.append(number)
            rows.append(row)
        headers = [own.header for own, _, _ in by_pass.values()]
        self.points = _in_order(header.points for header in headers)
        columns = {point: column for column, point in enumerate(self.points)}
        self.tokens = np.zeros(len(places), TOKEN)
        self.sketches = np.zeros((len(places), len(columns), WIDTH), np.float32)
        self.is_taken = np.zeros((len(places), len(columns)), bool)
        # By a module and how many of its choices come later: each token's, and the point that comes next.
        self.choices: dict[tuple[str, int], tuple[NDArray[Any], int]] = {}
        for own, numbers, rows in by_pass.values():
            taken = [columns[point] for point in own.header.points]
            self.tokens[numbers], cells = own.tokens[rows], np.ix_(numbers, taken)
            self.sketches[cells], self.is_taken[cells] = own.sketches[rows], True
            for number, (module, count) in enumerate(own.header.routers):
                key = module, sum(later == module for later, _ in own.header.routers[number + 1 :])
                column = taken[count] if 0 <= count < len(taken) else len(columns)
                self.choices.setdefault(key, (np.zeros(len(places), CHOICE), column))[0][numbers] = own.choices[
                    rows, number
                ]
        for column in (column for point, column in columns.items() if not (point.module or point.is_input)):
            self.is_taken[:, column] &= self.sketches[:, column].any(1)  # only some tokens have logits
        self.dtypes: dict[str, str] = {}
        for module, dtype in (item for header in headers for item in header.dtypes.items()):
            self.dtypes[module] = max(dtype, self.dtypes.get(module, dtype), key=dtypes.unit)
        self.sees_calls = all(header.sees_calls for header in headers)

    @property
    def is_sealed(self) -> bool:
        """Its inside was not seen, as in compiled code."""
        return len(self.points) <= 1

    def dtype_in(self, module: str) -> str:
        """The coarsest, in it or in a module inside it."""
        inside = (dtype for path, dtype in self.dtypes.items() if is_within(path, module))
        return max(inside, key=dtypes.unit, default="float32")


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


def _in_order(lists: Iterable[list[Point]]) -> list[Point]:
    """A point that only some passes have goes after the one that it follows there."""
    merged: list[Point] = []
    for points in dict.fromkeys(map(tuple, lists)):
        known, place = set(merged), 0
        for point in points:
            if point not in known:
                merged.insert(place, point)
            place = place + 1 if point not in known else merged.index(point) + 1
    return merged


@dataclasses.dataclass
class Column:
    trained: Point
    generated: Point
    number: int  # among the trainer's points
    is_named: bool  # it was paired by its name, and not by its values

    @property
    def module(self) -> str:
        """The one whose code made the values."""
        return _maker(self.trained)

    @property
    def generated_module(self) -> str:
        return _maker(self.generated)

    @property
    def label(self) -> str:
        point = self.trained
        return f"{point.module} (input)" if point.is_input else point.module or "(logits)"


def _maker(point: Point) -> str:
    if not point.is_input:
        return point.module
    outer = owner_of(point.module)
    return owner_of(outer) if point.module.rpartition(".")[2].isdigit() else outer  # a list of layers has no code


class Table:
    """Of pairs that have the same two sets of weights. Its rows are their tokens, sequence by sequence."""

    def __init__(self, pairs: list[Pair], mapping: Mapping | None) -> None:
        rows = [(pair, key) for pair in pairs for key in pair.generated.places if key in pair.trained.places]
        rows = [(pair, key) for pair, key in rows if not _record(pair.generated.places[key])["is_unsure"]]
        self.pairs = pairs
        self.generation = Side(pairs[0].generated, [pair.generated.places[key] for pair, key in rows])
        self.training = Side(pairs[0].trained, [pair.trained.places[key] for pair, key in rows])
        tokens = self.generation.tokens
        self.is_decoded: Flags = tokens["is_decoded"]
        starts = np.flatnonzero(np.diff(tokens["sequence"], prepend=-1)).tolist()
        self.spans = [slice(*ends) for ends in itertools.pairwise([*starts, len(rows)])]
        self.draws, self.is_drawn = np.zeros(len(rows), DRAW), np.zeros(len(rows), bool)
        for row, (pair, _) in enumerate(rows):
            draw = pair.generated.draws.get(int(tokens["index"][row]))
            if draw is not None and draw["next"] == self.training.tokens["next"][row]:
                self.draws[row], self.is_drawn[row] = draw, True
        self.gaps: Floats = np.where(self.is_drawn, self.draws["logprob"] - self.training.tokens["logprob"], np.nan)
        self.generated_name = self._names(mapping)
        self.columns: list[Column] = []
        self.errors: Floats = self._pair_points()

    def _names(self, mapping: Mapping | None) -> Callable[[str], str]:
        """From a trainer's name to the engine's, by a prefix, by equal weights, or as the user says."""
        ours, theirs = set(self.generation.model.modules), self.training.model.modules

        def prefixes(paths: Iterable[str]) -> list[str]:
            parts = max(paths, key=lambda path: path.count("."), default="").split(".")
            return ["".join(f"{part}." for part in parts[:count]) for count in range(min(_WRAPPERS, len(parts)))]

        def shared(pair: tuple[str, str]) -> int:
            return sum(path.startswith(pair[0]) and pair[1] + path[len(pair[0]) :] in ours for path in theirs)

        old, new = max(itertools.product(prefixes(theirs), prefixes(ours)), key=shared)

        def prefixed(path: str) -> str:
            return new + path[len(old) :] if path.startswith(old) and path else path

        # A weight with the same values names its module too.
        generated, trained = _marks(self.generation.model), _marks(self.training.model)
        taken, by_weight = set(map(prefixed, theirs)), {}
        for mark in generated.keys() & trained.keys():
            own, other = owner_of(trained[mark]), owner_of(generated[mark])
            if prefixed(own) not in ours and other not in taken:
                by_weight[own] = other

        def name(path: str) -> str:
            if mapping is not None and (stated := mapping.bench_name(path)) != path:
                return stated
            return by_weight.get(path) or prefixed(path)

        return name

    def _errors(self, ours: int, theirs: int, rows: slice = slice(None)) -> Floats:
        """Relative to the token's own norm, or to the usual one if that is larger: a norm from 8 numbers may be low."""
        generated, trained = self.generation.sketches[rows, ours], self.training.sketches[rows, theirs]
        is_taken = self.generation.is_taken[rows, ours] & self.training.is_taken[rows, theirs]
        with np.errstate(all="ignore"):
            norms, apart = (np.linalg.norm(own.astype(float), axis=1) for own in (trained, generated - trained))
            usual = middle(norms[is_taken & np.isfinite(norms)])
            errors = np.where(apart == 0, 0, apart / np.maximum(norms, usual))
        is_finite = [np.isfinite(own).all(1) for own in (generated, trained)]
        errors = np.where(is_finite[0] != is_finite[1], np.inf, np.where(is_finite[0], np.minimum(errors, 1e6), np.nan))
        return np.where(is_taken, errors, np.nan)

    def _pair_points(self) -> Floats:
        """By name. Between two such pairs, by their values: the earliest point that has nearly the same ones."""
        ours, theirs = self.generation.points, self.training.points
        numbers = {point: number for number, point in enumerate(ours)}
        renamed = (dataclasses.replace(point, module=self.generated_name(point.module)) for point in theirs)
        named = {number: numbers[point] for number, point in enumerate(renamed) if point in numbers}
        free, found, after = set(range(len(ours))) - set(named.values()), dict(named), -1
        sample = slice(None, None, -(-len(self.gaps) // _PAIRING_TOKENS) or 1)
        for number, point in enumerate(theirs):
            if number in named:
                after = named[number]
                continue
            before = next((other for own, other in named.items() if own > number and other > after), len(ours))
            fitting = [
                other for other in range(after + 1, before) if other in free and ours[other].width == point.width
            ]
            lows = {other: _low(self._errors(other, number, sample)) for other in fitting[:_NEAREST]}
            if (least := min(lows.values(), default=np.inf)) < th.SAME_VALUES:
                near = [other for other, low in lows.items() if low <= least * 1.01]
                found[number] = after = min(near, key=lambda other: (ours[other].is_input != point.is_input, other))
                free.remove(after)
        order = sorted(found)
        self.columns = [Column(theirs[number], ours[found[number]], number, number in named) for number in order]
        errors = [self._errors(found[number], number) for number in order]
        return np.stack(errors, 1) if errors else np.zeros((len(self.gaps), 0))

    @property
    def dtype(self) -> str:
        """The coarsest of the job. One that only a few of the trainer's modules have is no setting of the job."""
        ours, theirs = self.generation, self.training
        if theirs.is_sealed:
            return max(ours.dtype_in(""), theirs.dtype_in(""), key=dtypes.unit)
        counts = collections.Counter(theirs.dtypes.values())
        usual = [name for name, count in counts.items() if count >= th.USUAL_DTYPE * len(theirs.dtypes)]
        shared = counts.keys() if ours.is_sealed else counts.keys() & set(ours.dtypes.values())
        return max([*usual, *shared], key=dtypes.unit, default="float32")

    def outliers(self, column: int) -> Floats:
        """Each token's norm over the usual one."""
        norms = np.linalg.norm(self.training.sketches[:, self.columns[column].number].astype(float), axis=1)
        return np.asarray(np.nan_to_num(norms / (middle(norms) or np.inf), posinf=0))

    def from_earlier_tokens(self, values: Floats) -> Floats:
        """For each token, the largest value up to it in its sequence."""
        return np.concatenate([np.maximum.accumulate(values[span]) for span in self.spans])

    def path(self, module: str) -> str:
        """A trainer's module, as the job names it."""
        return f"{self.training.model.prefix}.{module}".strip(".")


def _marks(model: Model) -> dict[tuple[int, int], str]:
    """The matrices that their values in bfloat16 tell from all others."""
    marks = [((own.size, own.digests[1]), name) for name, own in model.weights.items() if own.levels and own.digests]
    counts = collections.Counter(mark for mark, _ in marks)
    return {mark: name for mark, name in marks if counts[mark] == 1}


def _record(place: Place) -> Any:
    return place[0].tokens[place[1]]


def _low(errors: Floats) -> float:
    """A fault spares some tokens, such as the prompt's. Zeros on both sides say nothing."""
    known = errors[~np.isnan(errors)]
    return float(np.quantile(np.minimum(known, 1e6), 0.1)) if len(known) else np.inf


def middle(values: Floats) -> float:
    """The median of those that are known, or 0."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else 0.0
