"""Whether generation has the trainer's weights, however they are named, fused or stored."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable

from trainprobe.analysis.compare import thresholds as th
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.token_trace import DIGESTED, Model, Weight

Weights = dict[str, Weight]
_MOST_PARTS = 4  # of a fused weight, unless it has all the weights of a module


@dataclasses.dataclass
class WeightCheck:
    """Each list has names of the trainer's."""

    differing: list[str] = dataclasses.field(default_factory=list)
    rounded: list[str] = dataclasses.field(default_factory=list)  # generation has them in fewer bits than its dtype
    unpaired: list[str] = dataclasses.field(default_factory=list)


def check_weights(generation: Model, training: Model, generated_name: Callable[[str], str]) -> WeightCheck:
    ours, theirs = (
        {name: own for name, own in model.weights.items() if own.digests} for model in (generation, training)
    )
    check, agreed = WeightCheck(), []
    for name, weight in list(theirs.items()):
        other = ours.get(generated_name(name))
        if other is not None and other.size == weight.size and _are_comparable([other, weight]):
            agreed += [ours.pop(generated_name(name)), theirs.pop(name)]
            if not _agree([other], [weight]):
                is_rounded = other.digests[0] in weight.digests[1:] or _is_quantised([other], [weight])
                (check.rounded if is_rounded else check.differing).append(name)
    _take_out_fused(ours, theirs, agreed)
    _take_out_fused(theirs, ours, agreed)
    for side in (ours, theirs):  # one side may hold a tied weight once, and the other twice
        for name in [name for name, weight in side.items() if any(_agree([weight], [own]) for own in agreed)]:
            del side[name]
    rest = [*ours.values(), *theirs.values()]
    if _size(_distinct(ours)) != _size(_distinct(theirs)) or not _are_comparable(rest):
        check.unpaired = list(theirs)
    elif rest and not _agree(_distinct(ours), _distinct(theirs)):
        if not check.differing and _is_quantised(list(ours.values()), list(theirs.values())):
            check.rounded += theirs
            return check
        check.differing = [name for name in training.weights if name in theirs or name in check.differing]
    return check


def _distinct(weights: Weights) -> list[Weight]:
    """Of the tied ones, which are the largest, only one counts."""
    largest = max((weight.size for weight in weights.values()), default=0)
    keys = ((weight.size, *weight.digests) if weight.size == largest else name for name, weight in weights.items())
    return list(dict(zip(keys, weights.values(), strict=True)).values())


def _take_out_fused(wholes: Weights, parts: Weights, agreed: list[Weight]) -> None:
    """Removes each of `wholes` that is made of one or more of `parts`, and those parts."""
    by_module: dict[str, list[str]] = collections.defaultdict(list)
    for name in parts:
        by_module[f"{owner_of(owner_of(name))} {name.rpartition('.')[2]}"].append(name)
    by_size: dict[int, list[tuple[str, ...]]] = collections.defaultdict(list)
    for names in by_module.values():
        counts = range(1, _MOST_PARTS + 1) if len(names) <= 2 * _MOST_PARTS else (1, len(names))
        for group in (group for count in counts for group in itertools.combinations(names, count)):
            by_size[_size(parts[name] for name in group)].append(group)
    for name, whole in list(wholes.items()):
        for group in by_size.get(whole.size, ()):
            if all(part in parts for part in group) and _agree([whole], [parts[part] for part in group]):
                agreed += [wholes.pop(name), *map(parts.pop, group)]
                break


def _is_quantised(ours: list[Weight], theirs: list[Weight]) -> bool:
    """Weights that are only older have as many distinct values, unless they are still zero."""
    levels = [sum(own.levels * own.size for own in side) / max(_size(side), 1) for side in (ours, theirs)]
    return 0 < levels[0] < th.QUANTISED * levels[1]


def _size(weights: Iterable[Weight]) -> int:
    return sum(weight.size for weight in weights)


def _are_comparable(weights: list[Weight]) -> bool:
    """A bfloat16 copy and a float16 copy of one weight have both been rounded, so they may differ and be right."""
    names = {weight.dtype for weight in weights}
    return names <= {"float64", *DIGESTED} and not names >= {"bfloat16", "float16"}


def _agree(ours: list[Weight], theirs: list[Weight]) -> bool:
    """As a 16-bit dtype among them rounds them, if there is one."""
    names = {weight.dtype for weight in (*ours, *theirs)}
    places = [place for place, dtype in enumerate(DIGESTED) if place and dtype in names] or [0]
    gaps = (sum(own.digests[place] for own in ours) - sum(own.digests[place] for own in theirs) for place in places)
    return _size(ours) == _size(theirs) and any(gap % 2**32 == 0 for gap in gaps)
