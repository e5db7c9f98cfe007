"""Recording a PyTorch script."""

from __future__ import annotations

import torch
from trainprobe_compat.debugger import PrecisionDebugger, seed_python
from trainprobe_compat.refusals import refuse_given, refusing

from trainprobe.collect.backends.pytorch import randomness
from trainprobe.collect.patches import Patches

__all__ = ["PrecisionDebugger", "seed_all"]
__getattr__ = refusing(
    __name__,
    "TrainerMon module_dump module_dump_end random_save acl_save AclGraphDumper set_fx_dump_config set_ge_dump_config",
)


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """`mode` turns on deterministic kernels."""
    refuse_given("seed_all", is_enhanced=is_enhanced or None)
    seed_python(seed, mode)
    (randomness.make_deterministic if mode else torch.manual_seed)(seed)
    if rm_dropout:
        randomness.disable_dropout(Patches())
