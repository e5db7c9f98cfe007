"""Comparing the settings of two modules, such as an epsilon, whose effect may lie below the rounding noise."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.align.arguments import Difference, differences_between
from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.error_model.families import family
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.analysis.compare.origins import Cause, Origin
from trainprobe.store.run.schema import DROPOUT_OFF, Kind, Phase
from trainprobe.store.steps.step import parse_arguments

Settings = dict[str, Any]
# A module's other floats may be statistics or clocks.
_SETTING = re.compile(
    r"(?!last_|running_|current_|prev|init|loss_scale|grad_scale)(.*_)?(eps|epsilon|scale|scaling|momentum|alpha|beta"
    r"|slope|temperature|theta|base|(soft)?cap(ping)?|multiplier|factor|coef|smoothing|threshold|limit|approximate"
    r"|dropout|drop_prob|drop_rate|p|p?drop|layerdrop)"
)
_EPSILON = re.compile(r"(.*_)?eps(ilon)?")
_SCALE = re.compile(r"((softmax|sm|attn|attention|qk)_)?(scale|scaling|multiplier|scale_value)")
_DROPOUT = re.compile(r"p|.*drop.*")
_RECURRENT = ("mode", "batch_first", "bidirectional", "num_layers")


def check_settings(pair: StepPair, t: int) -> None:
    """As a paired module call ends."""
    bench, target, b = pair.bench, pair.target, pair.target.partner[t]
    last = bench.last_inside.get(b, b), target.last_inside.get(t, t)
    ours, theirs = _Module(bench, b, last[0]), _Module(target, t, last[1])
    is_same_code = all(bench.partner[call] >= 0 for call in ours.calls) and len(ours.calls) == len(theirs.calls)
    if is_same_code and ours.settings == theirs.settings:
        return
    found = _by_name(pair, ours.settings, theirs.settings) or [*_by_meaning(ours, theirs)]
    # A script may transpose for a recurrent layer, so its form only explains a difference that has been found.
    explains = found or _recurrent_form(ours.settings, theirs.settings)
    if not explains:
        return
    for origin in pair.tally.origins.values():
        inside = (b, last[0]) if origin.in_benchmark else (t, last[1])
        if origin.step == pair.number and inside[0] < origin.call <= inside[1] and origin.is_fault:
            if origin.cause in (Cause.CODE, Cause.MISSING, Cause.RESULT) and origin.module == target.calls.module[t]:
                origin.cause = Cause.SETTING
                origin.details.insert(0, str(explains[0]))
            return
    if found and not (
        any(b < call <= last[0] for call in bench.blamed) or any(t < call <= last[1] for call in target.blamed)
    ):
        is_mode = ours.settings.get("training") != theirs.settings.get("training") and pair.tally.modes_differ
        pair.report(Origin.at(Cause.MODE if is_mode else Cause.SETTING, target, t, *map(str, found)))


def check_unseen_settings(pair: StepPair) -> None:
    """Modules inside compiled code make no calls that are seen, so the step lists their settings."""
    if not (pair.bench.step.module_settings or pair.target.step.module_settings):
        return
    ours, theirs = _settings_by_path(pair.bench), _settings_by_path(pair.target)
    for path, settings in theirs.items():
        unseen = pair.bench.step.module_settings.get(pair.tally.mapping.bench_name(path))
        if unseen is None and path not in pair.target.step.module_settings:
            continue
        if found := _by_name(pair, unseen or ours.get(path, {}), settings):
            calls = pair.target.calls
            around = [c for c in range(calls.count) if calls.kind[c] == Kind.MODULE and calls.module[c] in path]
            call = max(around, key=lambda c: len(calls.module[c]) * path.startswith(calls.module[c]), default=0)
            origin = Origin.at(Cause.SETTING, pair.target, call, *map(str, found), phase=Phase.FORWARD)
            origin.module = path
            pair.report(origin)
            return


def _settings_by_path(side: Side) -> dict[str, Settings]:
    calls = side.calls
    seen = (c for c in range(calls.count) if calls.kind[c] == Kind.MODULE and calls.phase[c] == Phase.FORWARD)
    return {calls.module[call]: parse_arguments(calls.args[call]) for call in seen} | side.step.module_settings


def _by_name(pair: StepPair, ours: Settings, theirs: Settings) -> list[Difference]:
    names = [name for name in theirs if name in ours and _SETTING.fullmatch(name)]
    if pair.crosses_frameworks:  # the others mean different things under one name
        ours, theirs = ({"eps" if n == "epsilon" else n: value for n, value in own.items()} for own in (ours, theirs))
        names = [name for name in theirs if name in ours]
        names = [
            name for name in names if _EPSILON.fullmatch(name) or _SCALE.fullmatch(name) or name in ("p", "approximate")
        ]
    if not (ours.get("training", True) or theirs.get("training", True)):
        names = [name for name in names if not _DROPOUT.fullmatch(name)]
    return [
        difference
        for difference in differences_between({n: ours[n] for n in names}, {n: theirs[n] for n in names})
        if difference.changes_formula
        and difference.gap > max(th.SAME_SETTING, th.ESCAPE_GAIN * pair.tally.escaped)
        and not (_SCALE.fullmatch(difference.name) and _is_same_scale(difference.bench, difference.target))
    ]


def _recurrent_form(ours: Settings, theirs: Settings) -> list[Difference]:
    names = _RECURRENT if all(name in ours and name in theirs for name in _RECURRENT) else ()
    return [
        Difference(name, ours[name], theirs[name], True, kind="setting") for name in names if ours[name] != theirs[name]
    ]


def _is_same_scale(ours: Any, theirs: Any) -> bool:
    """One module may divide where the other multiplies, or scale both queries and keys by the root."""
    if not all(isinstance(value, int | float) and 1e-30 < value < 1e30 for value in (ours, theirs)):
        return False
    return any(math.isclose(ours**power, theirs, rel_tol=th.SAME_SETTING) for power in (1, -1, 2, -2, 0.5, -0.5))


def _by_meaning(ours: _Module, theirs: _Module) -> Iterator[Difference]:
    """For modules that are written differently. A value that both hold anywhere counts as agreement."""
    left, right = ours.epsilons(), theirs.epsilons()
    # An epsilon may stand beside a sum in place of a mean, or outside the square root.
    width = ours.width()
    forms = [form for value in left for form in (value, value * width, value / width, value**2, value**0.5)]
    if left and right and not any(math.isclose(a, b, rel_tol=th.SAME_SETTING) for a in forms for b in right):
        yield Difference("the epsilon", left[0], right[0], True)
    left, right = ours.named(_SCALE), theirs.named(_SCALE)
    is_renamed = len(left) == len(right) == 1 and not any(map(_SCALE.fullmatch, ours.settings.keys() & theirs.settings))
    scales = [(left[0], right[0])] if is_renamed and not _is_same_scale(left[0], right[0]) else []
    left, right = ours.attention_scales(), theirs.attention_scales()
    scales += zip(left, right, strict=True) if len(left) == len(right) else ()
    for first, second in scales:
        if first and th.SAME_SETTING < abs(second / first - 1) < th.NEAR_SCALE:
            yield Difference("the scale", first, second, True)
            break
    rates = ours.dropout_rates(), theirs.dropout_rates()
    if None not in rates and rates[0] != rates[1]:
        words = [", ".join(map(str, found or [0])) for found in rates]
        yield Difference("the dropout rate", words[0], words[1], True)


class _Module:
    """One module call, with the modules inside it that the other run lacks."""

    def __init__(self, side: Side, call: int, last: int) -> None:
        self._side, self._call = side, call
        calls = side.calls
        self.settings = parse_arguments(calls.args[call])
        self.calls = []
        inner = call + 1
        while inner <= last:
            if calls.kind[inner] == Kind.MODULE and side.partner[inner] >= 0:
                inner = side.last_inside.get(inner, inner)
            elif calls.phase[inner] == Phase.FORWARD:
                self.calls.append(inner)
            inner += 1

    def _arguments(self) -> Iterator[tuple[int, Settings]]:
        return ((call, parse_arguments(self._side.calls.args[call])) for call in (self._call, *self.calls))

    def width(self) -> int:
        shapes = (self._side.tensors.shape[tensor] for tensor in self._side.calls.inputs[self._call])
        return next((shape[-1] for shape in shapes if shape), 1) or 1

    def named(self, pattern: re.Pattern[str]) -> list[float]:
        return [value for name, value in self.settings.items() if isinstance(value, float) and pattern.fullmatch(name)]

    def epsilons(self) -> list[float]:
        """By name, or as a tiny constant that is added, or given to a fused function."""
        calls = self._side.calls
        return [
            value
            for call, values in self._arguments()
            for name, value in values.items()
            if isinstance(value, float) and 0 < value <= th.LARGEST_EPSILON
            if _EPSILON.fullmatch(name) or calls.kind[call] == Kind.FUNCTION or canonical(calls.op[call]) == "add"
        ]

    def dropout_rates(self) -> list[float] | None:
        """Those that `--no-dropout` turned off. None if they are not known."""
        calls = self._side.calls
        is_hidden = any(calls.random_state[c] or calls.kind[c] == Kind.OPAQUE for c in self.calls)
        if DROPOUT_OFF not in self.settings or (is_hidden and self._side.step.level == "api"):
            return None
        lists = (values.get(DROPOUT_OFF) for _, values in self._arguments())
        return sorted({rate for rates in lists if isinstance(rates, list) for rate in rates if isinstance(rate, float)})

    def attention_scales(self) -> list[float]:
        """The factor between a product of queries and keys and its softmax, however it is applied."""
        calls, tensors, scales = self._side.calls, self._side.tensors, []
        for call, values in self._arguments():
            inputs, kind = calls.inputs[call], family(calls.op[call])
            if kind.is_softmax and inputs and calls.kind[call] == Kind.API:
                scales.append(self._factor(inputs[0]))
            elif kind.is_attention and len(inputs) > 2 and tensors.size[inputs[0]] > 1:
                given = values.get("scale")
                scale = given if isinstance(given, int | float) else tensors.shape[inputs[0]][-1] ** -0.5
                scales.append(scale * self._factor(inputs[0]) * self._factor(inputs[1]))
        return scales

    def _factor(self, tensor: int, *, is_past_product: bool = False) -> float:
        calls, tensors, factor = self._side.calls, self._side.tensors, 1.0
        while (call := tensors.call[tensor]) > self._call and (inputs := calls.inputs[call]) and max(inputs) < tensor:
            name, values = canonical(calls.op[call]), parse_arguments(calls.args[call])
            other = values.get("other")
            if name in ("mul", "div") and len(inputs) == 1 and isinstance(other, int | float) and other:
                factor *= other if name == "mul" else 1 / other
            elif name in ("matmul", "baddbmm") and len(inputs) > 1 and not is_past_product:
                alpha = values.get("alpha", 1) if isinstance(values.get("alpha"), int | float) else 1
                return float(factor * alpha * math.prod(self._factor(n, is_past_product=True) for n in inputs[-2:]))
            elif not (family(calls.op[call]).rearranges or family(calls.op[call]).adds):
                break
            tensor = max(inputs, key=lambda n: (tensors.requires_grad[n], tensors.size[n]))
        return factor
