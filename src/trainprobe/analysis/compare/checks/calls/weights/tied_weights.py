"""Two weights of one run that are one weight in the other."""

from __future__ import annotations

from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.distance import distance
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.store.run.schema import Phase

_SAME_VALUES = 1e-5
_CONSTANT_CREST = 1.5  # any two matrices of ones or zeros are equal


def find_tie(pair: StepPair) -> dict[int, Origin]:
    """By the target's call at which it first shows."""
    for tied, untied in ((pair.bench, pair.target), (pair.target, pair.bench)):
        for name, tensor in untied.trained.items():
            if name in tied.trained or len(untied.tensors.shape[tensor]) < 2:
                continue
            user = next((call for call in range(untied.calls.count) if tensor in untied.calls.inputs[call]), None)
            if user is not None and (other := _twin(tied, untied, tensor, user)):
                detail = (
                    f"`{name}` is tied to `{other}` in the {tied.name}, and is a separate weight in the {untied.name}"
                )
                origin = Origin.at(Cause.TIED, untied, user, detail, phase=Phase.WEIGHT)
                origin.module = name.rpartition(".")[0]
                return {user if untied is pair.target else max(0, *untied.partner[: user + 1]): origin}
    return {}


def _twin(tied: Side, untied: Side, tensor: int, user: int) -> str:
    """A weight that both runs have, and that the other run uses in this one's place or that holds its values."""
    partner = untied.partner[user]
    in_its_place = {tied.tensors.name[n] for n in tied.calls.inputs[partner]} if partner >= 0 else set()
    for name, other in tied.trained.items():
        if name in untied.trained and tied.tensors.shape[other] == untied.tensors.shape[tensor]:
            gap = distance(tied.tensors, other, untied.tensors, tensor)
            is_equal = gap is not None and gap.relative < _SAME_VALUES and tied.term(other, "").crest > _CONSTANT_CREST
            if is_equal or (name in in_its_place and untied.trained[name] not in untied.calls.inputs[user]):
                return name
    return ""
