"""The operators whose results may differ between two runs on the same inputs.

Most come from the list in the documentation of `torch.use_deterministic_algorithms`, which covers the CPU and CUDA.
"""

from __future__ import annotations

import re

from trainprobe.analysis.compare.align.operator_names import canonical
from trainprobe.store.run.schema import Phase

_WRITES_BY_INDEX = r"setitem|index_put|put|index_copy|max_unpool\dd"
_CONVOLUTIONS = r"conv(olution|_?transpose)?(\dd)?"
_ON_THE_HOST = {Phase.FORWARD: _WRITES_BY_INDEX, Phase.BACKWARD: "getitem|index|take"}
_ON_AN_ACCELERATOR = {
    Phase.FORWARD: (
        f"{_WRITES_BY_INDEX}|{_CONVOLUTIONS}|scatter(_add|_reduce)?|index_(add|reduce)|nll_loss.*|histc|bincount"
        "|(nan)?median|cumsum"
    ),
    Phase.BACKWARD: (
        rf"{_CONVOLUTIONS}|gather|take|index_select|repeat_interleave|pad|(replication|reflection)_pad\dd"
        r"|(max|avg)_pool3d.*|adaptive_(avg_pool[23]d|max_pool2d.*)|fractional_max_pool.*|interpolate|upsample.*"
        "|ctc_loss|embedding_bag|grid_sample.*"
        # These warn of it themselves, or their libraries say so.
        "|.*attention.*|.*attn.*|lstm|gru|rnn.*"
    ),
}


def is_nondeterministic(op: str, phase: str, device: str) -> bool:
    """Whether that is known of the operator's kernel, in that pass. Every accelerator is taken to be like CUDA."""
    pattern = (_ON_THE_HOST if device == "cpu" else _ON_AN_ACCELERATOR).get(phase)
    return pattern is not None and bool(re.fullmatch(pattern, canonical(op).rpartition(".")[2].lower()))
