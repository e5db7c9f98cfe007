"""Giving the benchmark's modules and weights the target's names, so that all else pairs and reports by name."""

from __future__ import annotations

import functools

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.step import Step

_UNPAIRED = "benchmark's "


def rename_benchmark(bench: Step, target: Step, mapping: Mapping) -> None:
    if not (mapping.modules or mapping.weights):
        return
    modules, weights = (_inverse(set(names), mapping) for names in (target.calls.module, target.tensors.name))
    modules.setdefault("", "")
    weights[""] = ""
    own_weights = set(target.tensors.name)

    @functools.cache
    def module(path: str) -> str:
        """A call in one that the target lacks counts as part of the nearest that it has, if their names differ."""
        outer = path
        while outer not in modules:
            outer = outer.rpartition(".")[0]
        return modules[outer] if mapping.modules or outer == path else path

    def weight(name: str) -> str:
        return weights.get(name, _UNPAIRED + name if name in own_weights else name)

    calls = bench.calls
    calls.module = [
        _UNPAIRED + path if kind == Kind.MODULE and mapping.modules and path not in modules else module(path)
        for kind, path in zip(calls.kind, calls.module, strict=True)
    ]
    bench.tensors.name = list(map(weight, bench.tensors.name))
    for call, kind in enumerate(calls.kind):
        if kind in (Kind.GRADIENT, Kind.UPDATE):
            calls.output_names[call] = tuple(map(weight, calls.output_names[call]))
        elif kind == Kind.OPAQUE:  # its weights are named from their module down
            calls.input_names[call] = _by_weight(bench, call)
    for call, kind in enumerate(target.calls.kind):
        if kind == Kind.OPAQUE:
            target.calls.input_names[call] = _by_weight(target, call)


def _inverse(names: set[str], mapping: Mapping) -> dict[str, str]:
    """A name that has a line of its own wins over one that a prefix leads to the same place."""
    in_order = sorted(names, key=lambda name: (name in mapping.modules or name in mapping.weights, name))
    return {mapping.bench_name(name): name for name in in_order}


def _by_weight(step: Step, call: int) -> tuple[str, ...]:
    calls = step.calls
    return tuple(
        step.tensors.name[tensor] or name
        for name, tensor in zip(calls.input_names[call], calls.inputs[call], strict=False)
    )
