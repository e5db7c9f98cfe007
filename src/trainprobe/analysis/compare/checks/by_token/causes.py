"""Why generation and training differ at the first point where they do."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import numpy as np

from trainprobe.analysis.compare.checks.by_token.rounding import Excess, Flips, Scan
from trainprobe.analysis.compare.checks.by_token.table import Flags, Side, Table, is_within
from trainprobe.analysis.compare.checks.by_token.weights import WeightCheck, check_weights
from trainprobe.analysis.compare.origins import module_words
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding, Severity
from trainprobe.numerics import dtypes
from trainprobe.store.run.schema import Phase

_SAME_PRECISION = "Generate in the trainer's dtype, or correct for the gap with importance sampling."
_SURE_SETTINGS = r"eps|^scal(e|ing)$"
_SAME_ROUTING = "Compare the two routers, or replay the generation's choices in training."


class _Cause(NamedTuple):
    code: str
    message: str
    advice: str


def finding_at(
    table: Table, severity: Severity, code: str, message: str, advice: str, module: str, **evidence: Any
) -> Finding:
    """`module` is the trainer's. One of PyTorch's own is placed at the module around it."""
    side, outer = table.training, module
    while outer and not (outer in side.model.modules and side.model.modules[outer].file):
        outer = owner_of(outer)
    own, site = side.model.modules.get(module), side.model.modules.get(outer)
    file, line = (site.file, site.line) if site and site.file else (None, None)
    where = side.process.rank, side.header.step, table.path(module), own.op if own else None, file, line
    return Finding(severity, code, message, advice, *where, {"phase": Phase.FORWARD, **evidence})


def token_evidence(table: Table, tokens: Flags) -> dict[str, Any]:
    """The earliest of them, and what they have in common."""
    records, rows = table.generation.tokens, np.flatnonzero(tokens)
    first = rows[records["index"][rows].argmin()]
    token = {name: records[name][first].item() for name in ("sequence", "index", "is_decoded")}
    decoded = table.is_decoded[rows]
    where = "decoding" if decoded.all() else "both" if decoded.any() else "prompt"
    return {"token": token, "tokens": len(rows), "of_tokens": len(tokens), "where": where}


def excess_evidence(table: Table, excess: Excess) -> dict[str, Any]:
    column = table.columns[excess.column]
    names = {"point": table.path(column.label), "generation_module": column.generated_module}
    return {"error": excess.error, "inherited": excess.inherited, **names, **token_evidence(table, excess.tokens)}


def explain(table: Table, scan: Scan, weights: WeightCheck) -> Finding | None:
    """The fault of one table, if it has one in its weights or its modules."""
    first = scan.first
    if isinstance(first, Flips):
        module, evidence = first.module, token_evidence(table, first.tokens)
    elif first is not None:
        module, evidence = table.columns[first.column].module, excess_evidence(table, first)
    else:
        module, evidence = "", {}
    if weights.differing or weights.rounded:
        return _weights_differ(table, weights, evidence)
    if first is None:
        return _below_rounding(table, scan)
    ours = table.columns[first.column].generated_module if isinstance(first, Excess) else table.generated_name(module)
    code, message, advice = _cause(table, scan, first, module, ours, weights)
    return finding_at(table, "error", code, message, advice, module, **evidence)


def _below_rounding(table: Table, scan: Scan) -> Finding | None:
    """A coarser dtype, or another scale or epsilon, is a fault even where 16-bit rounding hides its effect."""
    for module, ours in dict.fromkeys((column.module, column.generated_module) for column in table.columns):
        dtype = table.generation.dtypes.get(ours, "float32") if dtypes.unit(scan.dtype) > dtypes.FLOAT32 else "float32"
        if cause := _coarser(table, scan, module, dtype) or _settings_cause(table, module, ours, _SURE_SETTINGS):
            return finding_at(table, "error", *cause, module)
    return None


def _coarser(table: Table, scan: Scan, module: str, dtype: str) -> _Cause | None:
    if dtypes.unit(dtype) <= dtypes.unit(scan.dtype):
        return None
    message = f"{module_words(table.path(module))} computes in {dtype} in generation, and in {scan.dtype} in training"
    return _Cause("lower-precision", message, _SAME_PRECISION)


def _settings_cause(table: Table, module: str, ours: str, names: str = "") -> _Cause | None:
    """With `names`, only the settings that it matches count."""
    words = module_words(table.path(module))
    if not names and (rate := _dropout(table, module, ours)) is not None:
        message = f"{words} applies dropout of {rate:g} on one side only"
        return _Cause(
            "mode-differs", message, "Turn dropout off, so that the trainer scores the policy that generated."
        )
    if setting := _other_setting(table, module, ours, names):
        return _Cause("setting-differs", f"{words} has {setting}", "Give the engine the trainer's configuration.")
    return None


def _weights_differ(table: Table, weights: WeightCheck, evidence: dict[str, Any]) -> Finding:
    names = weights.differing or weights.rounded
    used = {point.module: number for number, point in reversed(list(enumerate(table.training.points)))}
    first = min(names, key=lambda name: used.get(owner_of(name), math.inf))
    which = f"`{table.path(first)}`" + f" and {len(names) - 1} more" * (len(names) > 1)
    evidence |= {"phase": Phase.WEIGHT, "weights": [table.path(name) for name in names]}
    if not weights.differing:
        message = f"generation has the trainer's weights rounded to fewer bits: {which}"
        return finding_at(table, "error", "lower-precision", message, _SAME_PRECISION, owner_of(first), **evidence)
    message = f"generation does not have the trainer's weights: it has other values for {which}"
    if (step := _step_of_weights(table)) is not None:
        message += f"; it still has those of step {step}"
        evidence["weights_of_step"] = step
    advice = "Send the weights to the engine after each update, and check that it loads every one of them."
    return finding_at(table, "error", "weights-unsynchronised", message, advice, owner_of(first), **evidence)


def _step_of_weights(table: Table) -> int | None:
    """The last earlier step in which the trainer had the weights that generation has."""
    trace, now = table.training.process.trace, table.training.header.step
    earlier = {own.header.step: own.header.model for own in trace.passes if own.header.has_gradients}
    for step in sorted((step for step in earlier if step < now), reverse=True):
        check = check_weights(table.generation.model, trace.models[earlier[step]], table.generated_name)
        if not (check.differing or check.rounded):
            return step
    return None


def _cause(table: Table, scan: Scan, first: Excess | Flips, module: str, ours: str, weights: WeightCheck) -> _Cause:
    words = module_words(table.path(module))
    flips = f"chooses other experts for {first.tokens.sum()} of {len(first.tokens)} tokens"
    if coarser := _coarser(table, scan, module, _dtype_at(table.generation, ours)):
        return coarser._replace(message=coarser.message + f", and so {flips}" * isinstance(first, Flips))
    if dtypes.unit(dtype := _dtype_at(table.training, module)) > dtypes.unit(scan.dtype):
        message = f"{words} computes in {dtype} in training, and in {scan.dtype} in generation"
        return _Cause("lower-precision", message, "Remove the cast, or turn autocast off around this module.")
    if (stored := _stored_dtype(table.generation, ours)) and not _stored_dtype(table.training, module):
        return _Cause("lower-precision", f"{words} has weights in {stored} in generation only", _SAME_PRECISION)
    if isinstance(first, Excess) and math.isinf(first.error):
        message = f"{words} gives NaN or infinite values on one side only"
        return _Cause("non-finite", message, "Check its inputs for values that its dtype or kernel cannot take.")
    if cause := _settings_cause(table, module, ours):
        return cause
    if isinstance(first, Flips):
        message = f"{words} {flips}, and not between nearly equal scores"
        return _Cause("routing-differs", message, _SAME_ROUTING)
    if (module, 0) in table.training.choices and not any(
        owner_of(path) == module for path in table.training.model.modules
    ):
        return _Cause("routing-differs", f"{words} gives its experts other scores or weights", _SAME_ROUTING)
    if positions := _other_positions(table, first):
        message = f"the model is given other positions for the same tokens: {positions}"
        return _Cause(
            "positions-differ", message, "Count `position_ids` from each sequence's first token, on both sides."
        )
    if side := _leaking_side(table, first):
        message = f"in {side}, {words} gives another result only for sequences that follow padding or another sequence"
        return _Cause("context-differs", message, "Pass the attention mask, or the bounds of the packed sequences.")
    if unpaired := [name for name in weights.unpaired if is_within(owner_of(name), module)]:
        message = f"{words} gives another result, and generation has no weight that equals `{table.path(unpaired[0])}`"
        return _Cause(
            "weights-unsynchronised", message, "Check how this weight is merged, quantised and sent to the engine."
        )
    where = ", only when it decodes from its cache" * bool(table.is_decoded[first.tokens].all())
    message = f"{words} gives another result in generation than in training{where}"
    return _Cause(
        "wrong-result", message, "Weights and inputs agree. Check the kernel, and the cache and mask that it is given."
    )


def _dtype_at(side: Side, module: str) -> str:
    """A module's input may have been cast by the one around it."""
    return max(side.dtype_in(module), side.dtypes.get(owner_of(module), "float32"), key=dtypes.unit)


def _stored_dtype(side: Side, module: str) -> str | None:
    """That of a quantised weight in the module."""
    inside = (own.dtype for name, own in side.model.weights.items() if is_within(owner_of(name), module))
    return next((dtype for dtype in inside if "int" in dtype or dtype.startswith("float8")), None)


def _settings(table: Table, module: str, ours: str) -> tuple[dict[str, Any], dict[str, Any]]:
    found = table.generation.model.modules.get(ours), table.training.model.modules.get(module)
    return (found[0].settings if found[0] else {}), (found[1].settings if found[1] else {})


def _dropout(table: Table, module: str, ours: str) -> float | None:
    for settings in _settings(table, module, ours):
        rates = (value for name, value in settings.items() if name == "p" or "drop" in name)
        if settings.get("training") and (rate := next((own for own in rates if type(own) is float and own), None)):
            return float(rate)
    return None


def _meaning(setting: str) -> str:
    return next((word for word in ("eps", "scal", "cap") if word in setting), setting)


def _other_setting(table: Table, module: str, ours: str, names: str) -> str:
    generated, trained = _settings(table, module, ours)
    by_meaning = {_meaning(name): value for name, value in generated.items()}
    for name, value in (item for item in trained.items() if re.search(names, item[0])):
        other = generated.get(name, by_meaning.get(_meaning(name)))
        if type(value) is float and type(other) is float and not math.isclose(other, value, rel_tol=1e-6):
            return f"`{name}` {other:g} in generation, and {value:g} in training"
    return ""


def _positions(table: Table, side: Side) -> Any:
    """A model that is told none counts the columns of its batch."""
    before = np.concatenate(
        [np.full(span.stop - span.start, side.tokens["before"][span.start]) for span in table.spans]
    )
    return np.where(side.tokens["position"] < 0, side.tokens["index"] + before, side.tokens["position"])


def _other_positions(table: Table, excess: Excess) -> str:
    """Rotary positions may be shifted for a whole sequence. That counts only if it shows in the embeddings."""
    ours, theirs = _positions(table, table.generation), _positions(table, table.training)
    shifts, modules = ours - theirs, table.training.model.modules
    earlier = (modules.get(column.trained.module) for column in table.columns[: excess.column])
    if not all(own is not None and "Embedding" in own.op for own in earlier):
        shifts = np.concatenate([shifts[span] - shifts[span.start] for span in table.spans])
    if not (table.from_earlier_tokens(np.abs(shifts))[excess.tokens] > 0).all():
        return ""
    row = np.flatnonzero(shifts)[0]
    return f"token {table.generation.tokens['index'][row]} has {ours[row]} in generation, and {theirs[row]} in training"


def _leaking_side(table: Table, excess: Excess) -> str:
    """A first token attends only to itself, so it differs only if it sees something before it."""
    starts = [span.start for span in table.spans if table.generation.tokens["index"][span.start] == 0]
    is_wrong = excess.tokens[starts]
    fits = [
        name
        for name, side in (("generation", table.generation), ("training", table.training))
        if is_wrong.any() and not (is_first := side.tokens["before"][starts] == 0)[is_wrong].any() and is_first.any()
    ]
    return " or ".join(fits)
