"""What a rank's modules are called in the reference."""

from __future__ import annotations

import re

from trainprobe.analysis.compare.align.mapping import Mapping, infer_mapping
from trainprobe.analysis.compare.checks.sharded.readings import read
from trainprobe.analysis.compare.checks.sharded.reference import Model, Reference
from trainprobe.analysis.compare.distance import GROSS

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)(\..+)")


def names_in_reference(reference: Reference, own: Model, given: Mapping) -> Mapping:
    if not any(given.bench_name(name) in reference.weights for name in own.weights):
        return infer_mapping(reference.step, own.step, given)
    return Mapping(_renumbered(reference, own, given) | given.modules, given.weights)


def _renumbered(reference: Reference, own: Model, given: Mapping) -> dict[str, str]:
    """Megatron numbers each pipeline stage's layers from 0. Their weights tell which they are."""

    def fits(name: str, counterpart: str) -> bool:
        weights = reference.weights.get(counterpart), own.weights[name]
        reading = weights[0] and read(reference.step, [weights[0].tensor], own.step, [weights[1].tensor], {})
        return bool(reading and not reading.way.is_of_norms and reading.relative < GROSS)

    if len(own.weights) >= len(reference.weights):
        return {}
    numbers = sorted({int(match[2]) for name in reference.weights if (match := _NUMBERED.fullmatch(name))})
    paths: dict[str, str] = {}
    settled: set[str] = set()
    for name, weight in own.weights.items():
        match, known = _NUMBERED.fullmatch(name), _NUMBERED.fullmatch(given.bench_name(name))
        if match and known and len(own.step.tensors.shape[weight.tensor]) > 1 and match[1] + match[2] not in settled:
            found = next((n for n in [int(known[2]), *numbers] if fits(name, f"{known[1]}{n}{known[3]}")), None)
            if found is not None:
                settled.add(match[1] + match[2])
                paths |= {match[1] + match[2]: f"{known[1]}{found}"} if found != int(known[2]) else {}
    return paths
