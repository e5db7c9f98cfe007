"""The operator families. Each file lists its own in `FAMILIES`, with their forward and backward rules.

A rule is a first-order estimate, from shapes and norms alone, of the error that a healthy call puts out. An error
travels either as the values do, and keeps its relative size, or as noise does, whichever gives more. The second counts
where terms cancel. A backward rule's inputs include what the forward call saved.
"""

from __future__ import annotations

import functools
import importlib
import re

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.analysis.compare.error_model.families.estimates import with_rounding
from trainprobe.analysis.compare.error_model.families.unknown import UNKNOWN
from trainprobe.analysis.compare.error_model.terms import EXACT, Allowance, Backward, Call, Family, Term

# An operator belongs to the first family that matches its name.
FILES = ["movement", "activations", "sums", "products", "softmax", "losses", "norms"]


@functools.cache
def family(op: str) -> Family:
    known = (each for name in FILES for each in importlib.import_module(f"{__name__}.{name}").FAMILIES)
    return next((each for each in known if re.fullmatch(each.operators, canonical(op), re.DOTALL)), UNKNOWN)


def forward_error(kind: Family, call: Call, out: Term) -> Allowance:
    rule = (kind if call.inputs else UNKNOWN).forward
    return EXACT if 0 in out.shape else with_rounding(rule(call, out), call.rounding, out)


def backward_error(kind: Family, call: Backward, out: Term) -> Allowance:
    rule = (kind if call.forward.inputs else UNKNOWN).backward
    return EXACT if 0 in out.shape else with_rounding(rule(call, out), call.forward.rounding, out)
