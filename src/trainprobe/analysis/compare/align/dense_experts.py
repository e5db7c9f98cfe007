"""Experts that one run gives every token, and the other only the tokens that are routed to them."""

from __future__ import annotations

import collections
from collections.abc import Hashable

from trainprobe.analysis.compare.align.arguments import differences
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.step import Step

_PICKS = ("where", "nonzero", "getitem", "index_select", "gather", "split", "masked_select")


def calls_in_rerouted_experts(bench: Step, target: Step) -> tuple[set[int], set[int]]:
    """Their tensors have other rows in each run, so they pair with nothing, and are judged by the mixture's result."""
    ours, theirs = _sibling_inputs(bench), _sibling_inputs(target)
    mixtures = {
        container
        for container in ours.keys() & theirs.keys()
        if _is_dense_form(ours[container], theirs[container]) or _is_dense_form(theirs[container], ours[container])
    }
    counts = {rows for name in mixtures for rows, _ in (*ours[name].values(), *theirs[name].values())}
    counts -= {max(rows for rows, _ in (*ours[name].values(), *theirs[name].values())) for name in mixtures}
    return _calls_within(bench, mixtures, counts), _calls_within(target, mixtures, counts)


Inputs = dict[str, tuple[int, int]]  # by module: the rows and the width of its input, as it is first called


def _sibling_inputs(step: Step) -> dict[str, Inputs]:
    """By the path of the list or dict that holds the modules. Such a container is never called itself."""
    calls, tensors = step.calls, step.tensors
    found: dict[str, Inputs] = collections.defaultdict(dict)
    called = set()
    for call, kind in enumerate(calls.kind):
        if kind == Kind.MODULE and calls.forward[call] < 0:
            path, inputs = calls.module[call], calls.inputs[call]
            called.add(path)
            if "." in path and inputs and (shape := tensors.shape[inputs[0]]) and shape[-1]:
                found[path.rpartition(".")[0]].setdefault(path, (tensors.size[inputs[0]] // shape[-1], shape[-1]))
    return {container: inputs for container, inputs in found.items() if container not in called}


def _is_dense_form(dense: Inputs, sparse: Inputs) -> bool:
    if len(dense) < 2 or len(set(dense.values())) > 1 or not sparse.keys() <= dense.keys():
        return False
    tokens, width = next(iter(dense.values()))
    counts = [rows for rows, _ in sparse.values()]
    # A stack of layers that is given a smaller batch has the same count throughout.
    is_routed = len(set(counts)) > 1 or len(sparse) < len(dense)
    return is_routed and {found for _, found in sparse.values()} == {width} and min(counts) < tokens >= max(counts)


def _calls_within(step: Step, containers: set[str], counts: set[int]) -> set[int]:
    """With the mixture's own calls that pick or weigh one expert's tokens, of which there are `counts`."""
    calls, shapes = step.calls, step.tensors.shape
    prefixes, mixtures = tuple(f"{path}." for path in containers), {path.rpartition(".")[0] for path in containers}
    found, picked = set[int](), set[int]()
    for call, path in enumerate(calls.module if containers else ()):
        if path.startswith(prefixes):
            found.add(call)
        elif path in mixtures and calls.kind[call] == Kind.API and calls.forward[call] < 0:
            is_picking = canonical(calls.op[call]) in _PICKS or not picked.isdisjoint(calls.inputs[call])
            if is_picking and (own := [t for t in calls.outputs[call] if shapes[t] and shapes[t][0] in counts]):
                found.add(call)
                picked.update(own)
    return found


def without_twins(bench: Step, ours: list[int], target: Step, theirs: list[int]) -> tuple[list[int], list[int]]:
    """For the blame: a call that both runs make in one module, each on other rows, is not where their code differs."""
    if len(ours) < 2 or len(theirs) < 2:
        return ours, theirs
    left, right = _by_trait(bench, ours), _by_trait(target, theirs)
    twins: tuple[set[int], set[int]] = set(), set()
    for trait in left.keys() & right.keys():
        for b, t in zip(left[trait], right[trait], strict=False):
            sizes = bench.tensors.size[bench.calls.outputs[b][0]], target.tensors.size[target.calls.outputs[t][0]]
            is_alike = not any(
                found.changes_formula for found in differences(bench.calls.args[b], target.calls.args[t])
            )
            if is_alike and sizes[0] != sizes[1]:
                twins[0].add(b)
                twins[1].add(t)
    rest = [call for call in ours if call not in twins[0]], [call for call in theirs if call not in twins[1]]
    if not (twins[0] and any(rest)):
        return ours, theirs
    # The mixture's own code always differs. A call that is left inside an expert should not.
    inner = [{call for calls in found.values() for call in calls} for found in (left, right)]
    odd = [call for call in rest[0] if call in inner[0]], [call for call in rest[1] if call in inner[1]]
    return odd if any(odd) else rest


def _by_trait(step: Step, region: list[int]) -> dict[Hashable, list[int]]:
    calls, found = step.calls, collections.defaultdict[Hashable, list[int]](list)
    outermost = min((calls.module[call] for call in region), key=len)  # the mixture's own code
    for call in region:
        if calls.outputs[call] and calls.module[call] != outermost:
            width = step.tensors.shape[calls.outputs[call][0]][-1:]
            found[calls.module[call], canonical(calls.op[call]), width].append(call)
    return found
