"""The tensors, arguments and source of a graph's nodes, a page of nodes at a time."""

from __future__ import annotations

import itertools
import math
from typing import Any

from trainprobe.analysis.compare.checks.calls.step_pair import matched
from trainprobe.analysis.compare.distance import distance
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.step import Step, parse_arguments
from trainprobe.viewer.answers import accuracy
from trainprobe.viewer.answers.graph import read_steps
from trainprobe.viewer.call_tree import BENCH, TARGET
from trainprobe.viewer.site import Site

NODES_A_PAGE = 128  # graph-node.js has the same
_MAX_TENSORS = 64  # a fused optimizer takes thousands


def nodes(site: Site, rank: int, step: int, phase: str, page: int) -> list[list[dict[str, Any] | None]]:
    calls = site.remember(
        "calls", (rank, step, phase), lambda: site.ask("graph", rank=rank, step=step, phase=phase)["calls"]
    )
    steps, described = read_steps(site, rank, step), []
    for pair in zip(*(own[page * NODES_A_PAGE : (page + 1) * NODES_A_PAGE] for own in calls), strict=True):
        errors = _errors(steps, *pair) if min(pair) >= 0 and not accuracy.layouts_differ(site) else {}
        described.append(
            [
                _call(steps[side], call, errors if side == TARGET else {}) if call >= 0 else None
                for side, call in enumerate(pair)
            ]
        )
    return described


def _errors(steps: dict[int, Step], b: int, t: int) -> dict[int, float | str]:
    """By the target's tensor. A difference in kind is named."""
    ours, theirs = steps[BENCH].calls, steps[TARGET].calls
    links = matched(ours.input_names[b], ours.inputs[b], theirs.input_names[t], theirs.inputs[t])[:_MAX_TENSORS]
    links += matched(ours.output_names[b], ours.outputs[b], theirs.output_names[t], theirs.outputs[t])[:_MAX_TENSORS]
    gaps = {
        link.target: distance(steps[BENCH].tensors, link.bench, steps[TARGET].tensors, link.target) for link in links
    }
    return {
        tensor: gap.relative if math.isfinite(gap.relative) else gap.mismatch for tensor, gap in gaps.items() if gap
    }


def _call(step: Step, call: int, errors: dict[int, float | str]) -> dict[str, Any]:
    calls = step.calls
    forward = calls.forward[call] if calls.forward[call] >= 0 else call
    described: dict[str, Any] = {
        name: getattr(calls, name)[call] for name in ("op", "module", "file", "line", "source")
    }
    described["arguments"] = {name: str(value) for name, value in parse_arguments(calls.args[forward]).items()}
    for title, tensors, names in (
        ("inputs", calls.inputs[call], calls.input_names[call]),
        ("outputs", calls.outputs[call], calls.output_names[call]),
    ):
        labelled = zip(tensors[:_MAX_TENSORS], itertools.chain(names, itertools.repeat("")), strict=False)
        described[title] = [_tensor(step, tensor, name) | {"error": errors.get(tensor)} for tensor, name in labelled]
    described["unlisted"] = sum(max(0, len(own[call]) - _MAX_TENSORS) for own in (calls.inputs, calls.outputs))
    return described


def _tensor(step: Step, tensor: int, name: str) -> dict[str, Any]:
    tensors = step.tensors
    described = {"name": name or tensors.name[tensor], "dtype": tensors.dtype[tensor], "shape": tensors.shape[tensor]}
    if tensors.role[tensor] is Role.UNREAD:
        return described
    return described | {column: getattr(tensors, column)[tensor] for column in ("norm", "absmax", "nans", "infs")}
