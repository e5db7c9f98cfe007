"""Pairing each generated sequence with the training pass's sequence of the same tokens."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Hashable, Iterator
from typing import Any

from trainprobe.store.run.manifest import RANK_FOLDER
from trainprobe.store.run.reader import Run
from trainprobe.store.run.token_trace import Header, How, Model, Pass, Trace, read_trace

Place = tuple[Pass, int]  # a token's pass, and its row there


@dataclasses.dataclass(eq=False)
class Process:
    run: int  # among those that were given
    rank: int
    trace: Trace

    @functools.cached_property
    def versions(self) -> list[int]:
        """For each of its models, a number that is the same for the same weights."""
        return [hash(tuple(tuple(own.digests) for own in model.weights.values())) for model in self.trace.models]

    @functools.cached_property
    def sequences(self) -> list[Sequence]:
        found: dict[int, Sequence] = {}
        for own in self.trace.passes:
            for row, (number, key, following) in enumerate(own.tokens[["sequence", "key", "next"]].tolist()):
                if number not in found:
                    found[number] = Sequence(self, number, own.header)
                found[number].places[key] = own, row
                found[number].keys.update((key, following))
        for draw in (draw for draws in self.trace.draws for draw in draws):
            if (sequence := found.get(int(draw["sequence"]))) is not None:
                sequence.draws[int(draw["index"])] = draw
        return list(found.values())

    @functools.cached_property
    def trained(self) -> dict[int, set[int]]:
        """By each trained model's identity, the `code_of` its passes with gradients."""
        found: dict[int, set[int]] = {}
        for header in (own.header for own in self.trace.passes if own.header.has_gradients):
            found.setdefault(self.trace.models[header.model].identity, set()).add(self.code_of(header))
        return found

    def code_of(self, header: Header) -> int:
        """Tells a pass with adapters from one without, by how many linear layers it calls."""
        modules = self.trace.models[header.model].modules
        used = (modules[point.module] for point in header.points if point.module in modules and not point.is_input)
        counts = collections.Counter(own.op for own in used if own.op.endswith("Linear"))
        return hash(frozenset(counts.items()))


@dataclasses.dataclass(eq=False)
class Sequence:
    process: Process
    number: int
    header: Header  # of its first pass
    places: dict[int, Place] = dataclasses.field(default_factory=dict)  # by each token's hash, in order
    keys: set[int] = dataclasses.field(default_factory=set)  # with that of the token after its last
    draws: dict[int, Any] = dataclasses.field(default_factory=dict)  # by the index of the token before

    @property
    def model(self) -> Model:
        return self.process.trace.models[self.header.model]

    @property
    def version(self) -> int:
        return self.process.versions[self.header.model]

    @functools.cached_property
    def is_generated(self) -> bool:
        return bool(self.draws) or any(own.tokens["is_decoded"][row] for own, row in self.places.values())

    @functools.cached_property
    def drawn(self) -> list[int]:
        """The hashes of the tokens that it drew and went on with. After its end it is fed padding instead."""
        fed = {int(own.tokens["index"][row]): key for key, (own, row) in self.places.items()}
        if not self.draws:
            return [key for key, (own, row) in self.places.items() if own.tokens["is_decoded"][row]]
        keys, is_fed = [], True
        for index, draw in sorted(self.draws.items()):
            if is_fed := fed[index + 1] == draw["next"] if index + 1 in fed else is_fed:
                keys.append(int(draw["next"]))
        return keys

    @property
    def scores_for_training(self) -> bool:
        """A reference model's pass does not, nor the trained model's with its adapters turned off."""
        trained = self.process.trained
        if self.header.has_gradients or not trained:
            return not self.is_generated
        return not self.is_generated and self.process.code_of(self.header) in trained.get(self.model.identity, ())

    @property
    def is_unsure(self) -> bool:
        return any(own.tokens["is_unsure"][row] for own, row in self.places.values())

    @property
    def is_sampler_unseen(self) -> bool:
        return not self.draws or sum(draw["how"] == How.UNSEEN for draw in self.draws.values()) > len(self.draws) / 2


@dataclasses.dataclass
class Pair:
    generated: Sequence
    trained: Sequence
    shared: int  # of the drawn tokens


@dataclasses.dataclass
class Pairing:
    generated: list[Sequence]
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    drawn: int = 0  # tokens, up to where the trainer cuts their sequences off
    after_update: int = 0  # of those, the ones that are trained on only after an update
    departing: list[Pair] = dataclasses.field(default_factory=list)  # the trainer goes on with other tokens

    def groups(self) -> list[list[Pair]]:
        """The pairs of the same two sets of weights, by the trainer's step."""
        groups: dict[Hashable, list[Pair]] = collections.defaultdict(list)
        for pair in sorted(self.pairs, key=lambda own: (own.trained.header.step, own.trained.process.rank)):
            sides = ((own.process, own.model.identity, own.version) for own in (pair.generated, pair.trained))
            groups[(*sides, pair.trained.header.step, pair.trained.header.has_gradients)].append(pair)
        return list(groups.values())


def processes_of(run: Run, number: int) -> list[Process]:
    """An engine and a trainer that one command starts are two attempts of one rank."""
    names = filter(None, (re.fullmatch(RANK_FOLDER, name) for name in sorted(run.folder.names())))
    traces = ((int(name[1]), read_trace(run.folder.child(name[0]))) for name in names)
    return [Process(number, rank, trace) for rank, trace in traces if trace is not None]


def pair_sequences(generating: list[Process], training: list[Process]) -> Pairing:
    pairing = Pairing([own for process in generating for own in process.sequences if own.is_generated])
    holders: dict[int, list[Sequence]] = collections.defaultdict(list)
    for sequence in (own for process in training for own in process.sequences if own.scores_for_training):
        for key in sequence.keys - {0}:
            holders[key].append(sequence)
    all_drawn = {key for own in pairing.generated for key in own.keys.union(own.drawn)}
    used: set[Sequence] = set()
    for generated in pairing.generated:
        counts = collections.Counter(holder for key in generated.drawn for holder in holders.get(key, ()))
        pairs = [Pair(generated, own, count) for own, count in counts.items() if not _is_earlier(generated, own)]
        in_time = [pair for pair in pairs if not _follows_update(generated, pair.trained)]
        best = max(in_time, key=lambda pair: _preference(pair, used), default=None)
        longest = max(pairs, key=lambda pair: pair.shared, default=None)
        is_cut_off = longest is not None and next(reversed(longest.trained.places)) in generated.drawn
        pairing.drawn += longest.shared if longest and is_cut_off else len(generated.drawn)
        pairing.after_update += (longest.shared if longest else 0) - (best.shared if best else 0)
        if best is not None:
            pairing.pairs.append(best)
            used.add(best.trained)
        if not (is_cut_off or generated.is_unsure):
            pairing.departing += list(_departures(generated, longest, holders, all_drawn))[:1]
    pairing.pairs = _without_coincidences(pairing.pairs)
    return pairing


def _is_earlier(generated: Sequence, trained: Sequence) -> bool:
    return trained.process is generated.process and trained.header.step < generated.header.step


def _follows_update(generated: Sequence, trained: Sequence) -> bool:
    """Whether the trainer has moved on since the generation, as it does with several updates for one batch."""
    if generated.version == trained.version:
        return False
    if trained.process is generated.process:
        return generated.header.step < trained.header.step
    earlier = (own.header for own in trained.process.trace.passes if own.header.step < trained.header.step)
    versions = trained.process.versions
    return any(own.time > generated.header.time and versions[own.model] != trained.version for own in earlier)


def _preference(pair: Pair, used: set[Sequence]) -> tuple[float, ...]:
    ours, theirs = pair.generated, pair.trained
    is_next = theirs.process is ours.process and theirs.header.step == ours.header.step
    is_same_rank = theirs.process.rank == ours.process.rank
    order = theirs.header.has_gradients, theirs not in used, is_same_rank, -theirs.header.time
    return pair.shared, is_next, theirs.version == ours.version, theirs.header.time > ours.header.time, *order


def _departures(
    generated: Sequence, longest: Pair | None, holders: dict[int, list[Sequence]], all_drawn: set[int]
) -> Iterator[Pair]:
    """The trainer's sequences that begin as this one does, and then have a token that nothing generated."""
    shared = longest.shared if longest else 0
    keys = list(dict.fromkeys([*generated.places, *generated.drawn]))
    if shared >= len(generated.drawn) or not (place := keys.index(generated.drawn[shared])):
        return
    for own in holders.get(keys[place - 1], ()):
        found, row = own.places[keys[place - 1]]
        is_in_time = not (_is_earlier(generated, own) or _follows_update(generated, own))
        if is_in_time and (following := int(found.tokens["next"][row])) and following not in all_drawn:
            yield Pair(generated, own, shared)


def _without_coincidences(pairs: list[Pair]) -> list[Pair]:
    """Another process may generate the same few tokens again with later weights."""
    owners = {pair.trained: pair.generated.version for pair in sorted(pairs, key=_claim)}
    return [
        pair
        for pair in pairs
        if pair.trained.process is pair.generated.process or pair.generated.version == owners[pair.trained]
    ]


def _claim(pair: Pair) -> tuple[int, float]:
    """The longest match has the best claim to a sequence, and then the last generation before its training."""
    lead = pair.trained.header.time - pair.generated.header.time
    return pair.shared, -lead if lead > 0 else lead - 1e9
