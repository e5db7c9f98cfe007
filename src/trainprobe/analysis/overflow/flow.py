"""Following non-finite values through one step: each such tensor learns where its values come from.

A mask's infinity must be told from one that an overflow made. Fingerprints count infinities, but keep no sign.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Hashable

from trainprobe.analysis.compare.align.arguments import group_size
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.overflow.reading import Reading
from trainprobe.analysis.overflow.records import Arrival, Birth, Mask, Taint
from trainprobe.numerics import dtypes
from trainprobe.store.run.schema import Kind, Phase, Role

_SOFTMAX = re.compile(".*(softmax|attention|logsumexp|logaddexp|cross_?entropy).*", re.IGNORECASE)
_LAYER = re.compile(r"(torch|mindspore(\.mint)?)\.nn\.")
_LABEL = re.compile("mask|(attn|attention|position|alibi).?bias", re.IGNORECASE)
_ARITHMETIC = ("mul", "sub", "rsub", "add", "div", "kl_div")
_FAR_BELOW = 1 / 64  # beside a value that overflowed, others come close to the limit


class Flow:
    def __init__(self, reading: Reading, earlier: dict[Hashable, Taint]) -> None:
        """`earlier` is what the step before left behind, by a weight's name or by content."""
        self.reading = reading
        self.taints: dict[int, Taint] = {}
        self.sent: dict[Hashable, Taint] = {}
        self.births = 0
        self._earlier = earlier
        self._turns: collections.Counter[Hashable] = collections.Counter()
        # FSDP and Megatron move gradients about in hooks, so one may turn up with no call that made it.
        self.latest_gradient: Taint | None = None
        for call in range(reading.calls.count if reading.non_finite else 0):
            self._follow(call)

    def left_behind(self) -> dict[Hashable, Taint]:
        names, content = self.reading.tensors.name, self.reading.content
        return {names[tensor] or content(tensor): taint for tensor, taint in self.taints.items()}

    def birth(self, call: int, tensor: int, *, is_given: bool = False, mask: str = "") -> Birth:
        reading, calls = self.reading, self.reading.calls
        site = reading.phase(call), calls.op[call], calls.file[call], calls.line[call]
        return Birth(reading.number, call, reading.rank, tensor, site, is_given, mask)

    def _follow(self, call: int) -> None:
        reading, calls = self.reading, self.reading.calls
        kind, exchange = calls.kind[call], self._exchange(call)
        for label, tensor in zip(calls.input_names[call], calls.inputs[call], strict=False):
            is_new = tensor in reading.non_finite and tensor not in self.taints
            if is_new and reading.tensors.role[tensor] is not Role.SAMPLE:
                self.taints[tensor] = self._given(call, tensor, label)
        if kind in (Kind.MODULE, Kind.UPDATE, Kind.SAVED):
            return
        tainted = [tensor for tensor in reading.inputs(call) if tensor in self.taints]
        for tensor in tainted if exchange else ():
            if (key := self._key(call, tensor, exchange)) not in self.sent:
                self.sent[key] = self._first(tainted)
        for place, tensor in enumerate(calls.outputs[call]):
            if reading.tensors.call[tensor] != call:
                continue
            if tensor in reading.non_finite:
                taint = self._received(call, tensor, tainted, exchange) or self._result(call, tensor, tainted)
                self.taints[tensor] = taint
                if calls.phase[call] in (Phase.BACKWARD, Phase.COMMUNICATION) and taint.mask is Mask.NO:
                    self.latest_gradient = taint
                if calls.phase[call] == Phase.RECOMPUTE:  # it stands for the original from here on
                    for original in calls.outputs[reading.forward_of(call)][place : place + 1]:
                        self.taints.setdefault(original, taint)
            elif tainted and reading.tensors.role[tensor] is Role.UNREAD:  # a buffer that is being filled
                self.taints[tensor] = self._first(tainted)

    def _given(self, call: int, tensor: int, label: str) -> Taint:
        reading = self.reading
        role, name = reading.tensors.role[tensor], reading.tensors.name[tensor]
        if role is Role.INPUT or (name and role in (Role.PARAMETER, Role.BUFFER)):
            latest = self.latest_gradient
            is_gathered = role is Role.PARAMETER and latest is not None and "all_gather" in latest.start.site[1]
            known = self._earlier.get(name) or (latest if is_gathered else None) if name else None
        else:
            known = self.latest_gradient or self._earlier.get(reading.content(tensor))
        if known is not None and (known.mask is Mask.NO or not reading.has_nan(tensor)):
            return known
        return Taint(self.birth(call, tensor, is_given=True), given_mask(reading, tensor, f"{label} {name}"))

    def _first(self, tensors: list[int]) -> Taint:
        return min((self.taints[tensor] for tensor in tensors), key=lambda taint: (taint.mask, taint.start))

    def _result(self, call: int, tensor: int, tainted: list[int]) -> Taint:
        reading = self.reading
        is_saved = not tainted and bool(tainted := self._saved(call))
        if not reading.has_nan(tensor):  # an infinity does not come from a NaN
            tainted = [t for t in tainted if not reading.has_nan(t) or reading.has_inf(t)]
        if not tainted:
            return self._unexplained(call) or self._shard(call, tensor) or self._born(call, tensor)
        taint = self._first(tainted)
        if taint.mask is not Mask.NO:
            if reading.has_nan(tensor) or is_saved:
                if misuses_mask(reading, call, taint.mask):
                    return self._born(call, tensor, self._writer(taint))
            elif self._adds_infinities(call, tensor, tainted):
                return self._born(call, tensor)
            elif passes_mask_on(reading, call):
                return taint
            taint = dataclasses.replace(taint, mask=Mask.NO)
        if is_saved and not taint.came_back:
            taint = dataclasses.replace(taint, came_back=reading.describe(call))
        if not taint.became_nan and reading.has_nan(tensor) and not any(map(reading.has_nan, tainted)):
            taint = dataclasses.replace(taint, became_nan=reading.describe(call))
        return taint

    def _born(self, call: int, tensor: int, mask: str = "") -> Taint:
        self.births += 1
        return Taint(self.birth(call, tensor, mask=mask), made_mask(self.reading, call, tensor))

    def _saved(self, call: int) -> list[int]:
        """The non-finite tensors of the forward pass that a backward call may have read."""
        reading, calls = self.reading, self.reading.calls
        if calls.phase[call] != Phase.BACKWARD or calls.kind[call] == Kind.SUM or calls.forward[call] < 0:
            return []
        if family(calls.op[call]).is_linear or reading.name(call) == "sum":
            return []
        forward = calls.forward[call]
        return [tensor for tensor in (*calls.inputs[forward], *calls.outputs[forward]) if tensor in self.taints]

    def _unexplained(self, call: int) -> Taint | None:
        """A gradient that unseen code hands on."""
        calls = self.reading.calls
        is_scripts = calls.kind[call] in (Kind.OPAQUE, Kind.ALIAS) and calls.parent[call] < 0
        is_from_nowhere = calls.kind[call] in (Kind.SUM, Kind.LOSS) and not self.reading.inputs(call)
        latest = self.latest_gradient
        is_reduced = calls.kind[call] == Kind.GRADIENT and latest is not None and isinstance(latest.source, Arrival)
        return latest if is_from_nowhere or is_reduced or (is_scripts and calls.phase[call] != Phase.BACKWARD) else None

    def _shard(self, call: int, tensor: int) -> Taint | None:
        """FSDP gathers a weight from a plain tensor, which has no name and seems to come from unseen code."""
        reading, calls, tensors = self.reading, self.reading.calls, self.reading.tensors
        if calls.kind[call] != Kind.OPAQUE or tensors.requires_grad[tensor] or reading.is_backward(call):
            return None
        readers = (other for other in range(call + 1, calls.count) if tensor in calls.inputs[other])
        if "all_gather" not in calls.op[next(readers, call)]:
            return None
        weights = sorted(other for other in reading.non_finite if tensors.name[other])
        return self._given(
            call, min(weights, key=lambda t: tensors.norm[t] != tensors.norm[tensor], default=tensor), ""
        )

    def _adds_infinities(self, call: int, tensor: int, tainted: list[int]) -> bool:
        """A sum that has more of them than the mask in it."""
        reading = self.reading
        return reading.name(call) == "add" and reading.share(tensor) > 1.0001 * sum(map(reading.share, tainted))

    def _writer(self, taint: Taint) -> str:
        reading, start = self.reading, taint.start
        if start.step != reading.number:
            return f"{start.site[1]} in step {start.step}"
        if start.is_given:
            return reading.tensors.name[start.tensor] or "the batch"
        return reading.describe(start.call)

    def _exchange(self, call: int) -> Hashable:
        """What the same collective is called on every rank, or None for a call that is none."""
        reading, calls = self.reading, self.reading.calls
        kind, op = calls.kind[call], calls.op[call]
        if kind == Kind.COLLECTIVE:
            values = reading.arguments(call)
            return reading.number, str(values.get("group")), str(values.get("sequence"))
        is_reduction = kind == Kind.GRADIENT and calls.phase[call] == Phase.COMMUNICATION  # DDP's
        if not (is_reduction or (kind == Kind.FUNCTION and op.startswith("torch.distributed.tensor."))):
            return None
        name = op, calls.phase[call], calls.module[call], calls.output_names[call]
        self._turns[name] += 1
        return reading.number, name, self._turns[name]

    def _key(self, call: int, tensor: int, exchange: Hashable) -> Hashable:
        """Two ranks number their sends and receives differently, but the tensor is the same at both ends."""
        is_direct = self.reading.name(call) in ("send", "recv")
        return (self.reading.number, self.reading.content(tensor)) if is_direct else exchange

    def _received(self, call: int, tensor: int, tainted: list[int], exchange: Hashable) -> Taint | None:
        reading = self.reading
        if not exchange:
            return None
        if tainted and (own := self._first(tainted)).mask is not Mask.NO and not reading.has_nan(tensor):
            return own
        arrival = Arrival(self._key(call, tensor, exchange), self._senders(call), self.birth(call, tensor))
        is_mask = reading.is_filled_like_a_mask(tensor) and reading.share(tensor) < 1
        return Taint(arrival, Mask.MAYBE if is_mask and not self.latest_gradient else Mask.NO)

    def _senders(self, call: int) -> tuple[int, ...]:
        if self.reading.calls.kind[call] != Kind.COLLECTIVE:
            return ()
        values = self.reading.arguments(call)
        members = _members(str(values.get("group")))
        only = values.get("peer" if self.reading.name(call) == "recv" else "root")
        if self.reading.name(call) in ("recv", "broadcast", "scatter") and type(only) is int:
            return members[only : only + 1] or members
        return members


def _members(group: str) -> tuple[int, ...]:
    """A large group is written by its ends and its size, and taken to be evenly spaced."""
    first, _, last = group.partition("/")[0].partition("..")
    if first.isdecimal() and last.isdecimal() and 1 < (size := group_size(group)) <= 1 << 20:
        return tuple(int(first) + place * (int(last) - int(first)) // (size - 1) for place in range(size))
    return tuple(int(rank) for rank in group.split(",") if rank.isdecimal())


def is_softmax(reading: Reading, call: int) -> bool:
    return bool(_SOFTMAX.fullmatch(reading.name(call).rpartition(".")[2]))


def given_mask(reading: Reading, tensor: int, label: str) -> Mask:
    """For a batch or a buffer, which comes with a name at best."""
    if reading.has_nan(tensor):
        return Mask.NO
    is_partly_filled = reading.is_filled_like_a_mask(tensor) and reading.share(tensor) < 1
    return Mask.YES if is_partly_filled or _LABEL.search(label) else Mask.MAYBE


def made_mask(reading: Reading, call: int, tensor: int) -> Mask:
    """For a result whose inputs were finite."""
    calls, name = reading.calls, reading.name(call)
    if reading.has_nan(tensor) or calls.phase[call] not in (Phase.FORWARD, Phase.RECOMPUTE):
        return Mask.NO
    if -math.inf in reading.numbers(call):
        return Mask.YES
    if calls.kind[call] == Kind.OPAQUE:
        if reading.is_filled_like_a_mask(tensor) and (reading.share(tensor) < 1 or not reading.tensors.shape[tensor]):
            return Mask.YES
        is_far = reading.peak(tensor) < _FAR_BELOW * dtypes.largest(reading.narrowest(call))
        is_patterned = reading.tensors.infs[tensor] > 1 and reading.share(tensor) < 1
        return Mask.MAYBE if is_far and is_patterned and _is_own_code(reading, call) else Mask.NO
    if name in ("log", "to") and reading.is_filled_like_a_mask(tensor) and reading.share(tensor) < 1:
        return Mask.MAYBE  # the log of ones and zeros; -1e9 in float16
    if name in ("add", "sub", "to") and any(map(reading.is_filled_like_a_mask, reading.inputs(call))):
        return Mask.MAYBE  # the dtype's least value, and a little more
    return Mask.NO


def passes_mask_on(reading: Reading, call: int) -> bool:
    """Whether an infinity that goes through the call is still a mask."""
    if _is_own_code(reading, call):
        return True
    kind = family(reading.calls.op[call])
    return (
        kind.only_moves or kind.has_kink or kind.adds or reading.name(call) in _ARITHMETIC or is_softmax(reading, call)
    )


def misuses_mask(reading: Reading, call: int, mask: Mask) -> bool:
    """Whether a NaN that the call makes of a mask is its own doing, not that of whoever wrote the infinity."""
    if _is_own_code(reading, call):
        return mask is Mask.YES
    is_arithmetic = mask is Mask.YES and reading.name(call) in _ARITHMETIC
    return is_arithmetic or is_softmax(reading, call) or reading.is_backward(call)


def _is_own_code(reading: Reading, call: int) -> bool:
    """Neither an operator nor one of the framework's layers."""
    return reading.calls.kind[call] != Kind.API and not _LAYER.match(reading.calls.op[call])
