"""Which of a leader's weights each of a follower's takes, and which of its modules are the leader's boundaries.

The two may have other seeds, so values help only where they happen to agree. Names come first, then the order.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from trainprobe.collect.follow.party import Values
from trainprobe.common.module_paths import owner_of
from trainprobe.errors import TrainprobeError

Shape = tuple[int, ...]
_SYNONYMS = {
    "gamma": "weight", "beta": "bias", "embedding_table": "weight", "moving_mean": "running_mean",
    "moving_variance": "running_var",
}  # fmt: skip
_ENOUGH_PAIRED = 0.9  # of each model's elements. `compare` reports the rest.


@dataclasses.dataclass(frozen=True)
class Described:
    name: str
    shape: Shape
    owner: str
    is_parameter: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outline(self) -> Shape:
        """Axes of length 1 are one framework's habit."""
        return tuple(length for length in self.shape if length != 1)

    @property
    def kind(self) -> str:
        last = self.name.rpartition(".")[2]
        return _SYNONYMS.get(last, last)


@dataclasses.dataclass
class Group:
    """Laid end to end, the leader's weights and the follower's hold the same elements."""

    leaders: list[Described]
    own: list[Described]
    is_transposed: bool = False

    def convert(self, values: list[Values]) -> Iterator[tuple[Described, Values]]:
        if len(self.leaders) == len(self.own) == 1:  # it may have been gathered or released since it was paired
            yield self.own[0], np.swapaxes(values[0], -1, -2) if self.is_transposed else values[0]
            return
        flat = np.concatenate([part.reshape(-1) for part in values])
        ends = itertools.accumulate(weight.size for weight in self.own)
        for weight, end in zip(self.own, ends, strict=True):
            yield weight, flat[end - weight.size : end].reshape(weight.shape)


def _plain_name(name: str) -> str:
    owner, _, last = name.rpartition(".")
    return f"{owner}.{_SYNONYMS.get(last, last)}"


def pair_weights(
    leaders: list[Described],
    own: list[Described],
    rename: Callable[[str], str],
    marks: tuple[Callable[[str], Hashable], Callable[[str], Hashable]],
) -> list[Group]:
    """`marks` give, for each side, what tells a weight by its values, or None."""
    groups = _by_name(leaders, own, rename)
    for search in (lambda left, right: _by_values(left, right, marks), _by_order):
        groups += search(*_left_over(leaders, own, groups))
    for side, weights, rest in zip(("leader", "job"), (leaders, own), _left_over(leaders, own, groups), strict=True):
        total, unpaired = (sum(weight.size for weight in each if weight.is_parameter) for each in (weights, rest))
        if unpaired > (1 - _ENOUGH_PAIRED) * total:
            largest = max(rest, key=lambda weight: weight.size)
            raise TrainprobeError(
                f"the leader trained another model: only the {side} has `{largest.name}` of shape "
                f"{list(largest.shape)}, and {unpaired / total:.0%} of its weights have no counterpart; lead with "
                "the same model, or pair the names with --mapping"
            )
    return groups


def _left_over(leaders: list[Described], own: list[Described], groups: list[Group]) -> list[list[Described]]:
    paired = {w for group in groups for w in group.leaders}, {w for group in groups for w in group.own}
    return [
        [w for w in side if w.is_parameter and w not in done] for side, done in zip((leaders, own), paired, strict=True)
    ]


def _is_transpose(leader: Described, own: Described) -> bool:
    return len(own.shape) > 1 and leader.shape == (*own.shape[:-2], own.shape[-1], own.shape[-2])


def _by_name(leaders: list[Described], own: list[Described], rename: Callable[[str], str]) -> list[Group]:
    known = {_plain_name(weight.name): weight for weight in leaders}
    pairs = [(known[name], weight) for weight in own if (name := _plain_name(rename(weight.name))) in known]
    # A square matrix is transposed if the others of its classes are.
    transposing = {
        (leader.owner, weight.owner)
        for leader, weight in pairs
        if leader.shape != weight.shape and _is_transpose(leader, weight)
    }
    groups = []
    for leader, weight in pairs:
        if _is_transpose(leader, weight) and (leader.owner, weight.owner) in transposing:
            groups.append(Group([leader], [weight], is_transposed=True))
        elif leader.outline == weight.outline:
            groups.append(Group([leader], [weight]))
        elif weight.is_parameter and leader.owner == weight.owner and len(pairs) == len(own) == len(leaders):
            raise TrainprobeError(
                f"the leader trained another model: `{weight.name}` has the shape {list(weight.shape)}, and the "
                f"leader's has {list(leader.shape)}; lead with the same model and the same parallel layout"
            )
    return groups


def _by_values(
    leaders: list[Described], own: list[Described], marks: tuple[Callable[[str], Hashable], ...]
) -> list[Group]:
    """For jobs that have loaded the same weights. A bias of zeros follows the matrix beside it."""
    known = {(w.outline, mark): w for w in reversed(leaders if own else ()) if (mark := marks[0](w.name)) is not None}
    found = [(known.pop((weight.outline, marks[1](weight.name)), None), weight) for weight in own if known]
    pairs = {weight: leader for leader, weight in found if leader is not None}
    owners = {owner_of(weight.name): owner_of(leader.name) for weight, leader in pairs.items()}
    free = {(owner_of(w.name), w.kind, w.outline): w for w in set(leaders) - set(pairs.values())}
    for weight in (weight for weight in own if weight not in pairs):
        if leader := free.pop((owners.get(owner_of(weight.name), "?"), weight.kind, weight.outline), None):
            pairs[weight] = leader
    return [Group([leader], [weight]) for weight, leader in pairs.items()]


def _ancestors(name: str) -> Iterator[str]:
    while name:
        yield (name := owner_of(name))


def _by_order(leaders: list[Described], own: list[Described]) -> list[Group]:
    """Inside the smallest module that both have, weights of one kind pair up in order. Several may make up one."""
    shared = set.intersection(*({path for w in side for path in _ancestors(w.name)} for side in (leaders, own)))
    queues: dict[Hashable, list[list[Described]]] = collections.defaultdict(lambda: [[], []])
    for which, side in enumerate((leaders, own)):
        has_matrix = {owner_of(weight.name) for weight in side if len(weight.outline) > 1}
        for weight in side:
            module = next((path for path in _ancestors(weight.name) if path in shared), "")
            is_matrix, owner = len(weight.outline) > 1, owner_of(weight.name)
            kind = weight.outline[-1] if is_matrix else (owner in has_matrix, "bias" in weight.kind)
            queues[module, kind][which].append(weight)
    groups = []
    for left, right in queues.values():
        found, group = [], Group([], [])
        while left or right:
            is_behind = sum(w.size for w in group.leaders) <= sum(w.size for w in group.own)
            if not (source := left if is_behind else right):
                break
            (group.leaders if is_behind else group.own).append(source.pop(0))
            if group.own and sum(w.size for w in group.leaders) == sum(w.size for w in group.own):
                found.append(group)
                group = Group([], [])
        # Weights that add up only by chance do not fit.
        groups += [each for each in found if 1 in (len(each.leaders), len(each.own)) or not (group.leaders or right)]
    return groups


def pair_modules(
    boundaries: list[str], paths: list[str], groups: list[Group], rename: Callable[[str], str]
) -> dict[str, str]:
    """By the follower's path. Modules are the same if they hold the same weights, or none and have the same name."""
    held: list[dict[str, set[int]]] = [collections.defaultdict(set), collections.defaultdict(set)]
    partial: list[set[str]] = [set(), set()]  # those that hold only a part of a fused weight
    for number, group in enumerate(groups):
        for which, weights in enumerate((group.leaders, group.own)):
            chains = [set(_ancestors(weight.name)) for weight in weights if weight.is_parameter]
            for path in set().union(*chains):
                held[which][path].add(number)
            partial[which] |= set().union(*chains) - set.intersection(*chains) if chains else set()
    candidates = collections.defaultdict(list)
    for path in (path for path in held[0] if path not in partial[0]):
        candidates[frozenset(held[0][path])].append(path)
    wanted, pairs = set(boundaries), {}
    for path in dict.fromkeys(path for path in paths if path and path not in partial[1]):
        alike = candidates[frozenset(held[1].get(path, ()))]
        name = rename(path)
        if name not in alike and alike and not (held[1][path] & held[0].get(name, set())):
            name = min(alike, key=len)
        if name in alike:
            alike.remove(name)
        if name in wanted and bool(held[0].get(name)) == bool(held[1].get(path)):
            wanted.remove(name)
            pairs[path] = name
    return pairs
