"""Which sequence each token of a forward pass belongs to, across the passes of a generation."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import os
import secrets
import tempfile

from trainprobe.store.cache import cache_folder
from trainprobe.store.run.token_trace import KEY_VARIABLE

_OPEN_SEQUENCES = 4096  # of one model, that a later pass may continue
State = bytes  # the hash of a token and all before it. Its first half is stored, and its second half never is.


def secret_key() -> bytes:
    """Without a secret, the hashes could be undone token by token. Two runs need the same one, so it is kept."""
    if given := os.environ.get(KEY_VARIABLE):
        return hashlib.blake2b(os.fsencode(given), digest_size=16).digest()
    fresh, traces = secrets.token_bytes(16), cache_folder()
    if traces is None:
        return fresh
    path = traces.parent / "token-key"
    with contextlib.suppress(OSError):
        if not os.path.exists(path):
            os.makedirs(path.parent, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(fresh)
                os.link(file.name, path)  # of several ranks, the first wins
    with contextlib.suppress(OSError), open(path, "rb") as kept:
        return kept.read(16) or fresh
    return fresh


def following(state: State, token: int) -> State:
    return hashlib.blake2b(state + token.to_bytes(8, "little", signed=True), digest_size=16).digest()


def key_of(state: State) -> int:
    return int.from_bytes(state[:8], "little", signed=True)


@dataclasses.dataclass(eq=False)
class Sequence:
    number: int
    states: list[State] = dataclasses.field(default_factory=list)
    sampled: int | None = None  # the token that was drawn after its last one
    last_pass: int = -1
    is_traced: bool | None = None  # None until that is decided
    uses_cache: bool = False
    cache: object = None  # stands for the one that its last pass was given


@dataclasses.dataclass
class Segment:
    """Tokens of one sequence that lie in one pass."""

    places: list[int]  # among the pass's tokens, flattened
    tokens: list[int]
    positions: list[int] | None  # as the model is told
    row: int  # of the batch
    start: int | None  # how many of its tokens came in earlier passes; None for some unknown number
    before: int = 0  # the tokens before it in its row: padding, or other sequences
    is_start_sure: bool = False  # the cache itself has told it


@dataclasses.dataclass
class Link:
    """A segment in its sequence."""

    segment: Segment
    sequence: Sequence
    first: int = 0  # the index of the segment's first token
    is_decoded: bool = False  # it continues an earlier pass
    is_unsure: bool = False
    was_sampled: int | None = None  # what had been drawn in its first token's place

    @property
    def states(self) -> list[State]:
        return self.sequence.states[self.first : self.first + len(self.segment.tokens)]


class Sequences:
    """Those of one model. `numbers` gives each new one its number."""

    def __init__(self, root: State, numbers: itertools.count[int]) -> None:
        self._root, self._numbers = root, numbers
        self._open: collections.deque[Sequence] = collections.deque(maxlen=_OPEN_SEQUENCES)
        self._last: list[Link] = []
        self._rows = self._passes = 0
        self._cache: object = None

    def forget(self) -> None:
        self._open.clear()
        self._last = []

    def whole(self, segment: Segment) -> Link:
        """A sequence that begins in this pass."""
        states = itertools.accumulate(segment.tokens, following, initial=self._root)
        return Link(segment, Sequence(next(self._numbers), list(states)[1:]))

    def link(self, segments: list[Segment], rows: int, cache: object, *, may_be_joined: bool) -> list[Link]:
        """For a pass without gradients. With `may_be_joined`, a segment may be the next tokens of several sequences.

        A segment whose earlier tokens were not seen is left out.
        """
        self._passes, self._cache = self._passes + 1, cache
        found: list[tuple[Segment, Sequence | None, bool]] = []
        claimed: set[Sequence] = set()
        waiting = segments[::-1]
        while waiting:
            segment = waiting.pop()
            if segment.start == 0 or (segment.start is None and not self._last):
                found.append((segment, None, False))
                continue
            parent, is_unsure = self._parent(segment, rows, claimed, is_alone=len(segments) == 1)
            if parent is None:
                continue
            if may_be_joined and parent.sampled == segment.tokens[0] and len(segment.tokens) > 1:
                waiting.append(_part(segment, slice(1, None)))
                segment = _part(segment, slice(1))
            claimed.add(parent)
            found.append((segment, parent, is_unsure))
        links = [
            self._begun(own) if parent is None else self._extended(own, parent, doubt) for own, parent, doubt in found
        ]
        for link in links:
            link.sequence.last_pass, link.sequence.sampled, link.sequence.cache = self._passes, None, cache
        self._last, self._rows = links, rows
        return links

    def _begun(self, segment: Segment) -> Link:
        """Decoding without a cache gives the whole sequence again, with one more token."""
        link = self.whole(segment)
        states = link.sequence.states
        for earlier in (own.sequence for own in self._last if own.segment.row == segment.row):
            if len(states) > 1 and earlier.states[-1] == states[-2] and not earlier.uses_cache:
                earlier.states.append(states[-1])
                return Link(_part(segment, slice(-1, None)), earlier, len(states) - 1, True, False, earlier.sampled)
        self._open.append(link.sequence)
        return link

    def _extended(self, segment: Segment, parent: Sequence, is_unsure: bool) -> Link:
        first, parent.uses_cache = len(parent.states), True
        parent.states += list(itertools.accumulate(segment.tokens, following, initial=parent.states[-1]))[1:]
        return Link(segment, parent, first, True, is_unsure, parent.sampled)

    def _parent(
        self, segment: Segment, rows: int, claimed: set[Sequence], *, is_alone: bool
    ) -> tuple[Sequence | None, bool]:
        """The sequence that it continues, and whether another would fit as well. Positions may be the fault."""
        token, start = segment.tokens[0], segment.start
        same_row = [link.sequence for link in self._last if link.segment.row == segment.row and rows == self._rows]
        if (
            rows > 1
            and same_row
            and (same_row[-1].sampled in (None, token) or start in (None, len(same_row[-1].states)))
        ):
            return same_row[-1], False

        def fit(sequence: Sequence) -> tuple[int, int]:
            has_length, has_token = len(sequence.states) == start, sequence.sampled == token
            if has_length:
                return 4 if has_token else 3 if sequence.sampled is None else 1, sequence.last_pass
            return 2 * (has_token and (start is None or sequence.last_pass == self._passes - 1)), sequence.last_pass

        # An engine keeps its requests in order, so of equally good ones the first is taken.
        known = dict.fromkeys([*(link.sequence for link in self._last), *self._open])
        cached = [sequence for sequence in known if self._cache and sequence.cache is self._cache]
        last = max(cached, key=lambda sequence: sequence.last_pass, default=None)
        if is_alone and last is not None and segment.is_start_sure and start and start < len(last.states):
            return self._fork(last, start), False  # speculative decoding has taken tokens back
        fits = {sequence: own for sequence in cached or known if (own := fit(sequence))[0]}
        if free := [sequence for sequence in fits if sequence not in claimed]:
            best = max(free, key=fits.__getitem__)
            rivals = {sequence.states[-1] for sequence, own in fits.items() if own[0] >= fits[best][0]}
            return best, len(rivals) > 1
        if same_row and (rows > 1 or (is_alone and len(segment.tokens) == 1)):
            return same_row[-1], False
        return self._cached_prefix(start)

    def _cached_prefix(self, length: int | None) -> tuple[Sequence | None, bool]:
        """An engine may take a new request's first tokens from the cache of another."""
        longer = [sequence for sequence in self._open if length and len(sequence.states) >= length]
        if not longer or length is None:
            return None, False
        return self._fork(longer[-1], length), len({sequence.states[length - 1] for sequence in longer}) > 1

    def _fork(self, sequence: Sequence, length: int) -> Sequence:
        self._open.append(Sequence(next(self._numbers), sequence.states[:length]))
        return self._open[-1]


def _part(segment: Segment, part: slice) -> Segment:
    positions = segment.positions and segment.positions[part]
    start = positions[0] if positions else segment.start
    return Segment(segment.places[part], segment.tokens[part], positions, segment.row, start, segment.before)
