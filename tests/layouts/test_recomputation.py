"""Activation checkpointing under FSDP, which gathers the weights again before a block is recomputed."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from tests.runs import calls, codes, fit, mlp, place
from tests.train.ranks import on_ranks

pytestmark = pytest.mark.acceptance


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Dropout(0.3), nn.Linear(32, 32), nn.Tanh())
        self.run = functools.partial(checkpoint, **options) if options else lambda body, x: body(x)

    def forward(self, x):
        return x + self.run(self.body, x)


def shard(model, wrapping):
    from torch.distributed import fsdp

    blocks = list(model[1:3])
    if wrapping == "fsdp1":
        policy = fsdp.wrap.ModuleWrapPolicy([Block])
        cpu = torch.device("cpu")
        return fsdp.FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True, auto_wrap_policy=policy)
    mesh = dist.init_device_mesh("cpu", (2,))
    precision = fsdp.MixedPrecisionPolicy(torch.bfloat16 if wrapping == "bfloat16" else None)
    inner = [block.body[1] for block in blocks if wrapping == "nested"]
    for module in (*inner, *blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def record_all(folder, wrapping, reentrant):
    dist.init_process_group("gloo")
    for name in ("stored", "recomputed", "redrawn"):
        options = {} if name == "stored" else {"use_reentrant": reentrant, "preserve_rng_state": name != "redrawn"}
        torch.manual_seed(0)
        model = shard(mlp(Block(options), Block(options)), wrapping)
        with trainprobe.record(folder / name, steps="0-1"), torch.utils.checkpoint.set_checkpoint_early_stop(False):
            fit(model, 2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrapping", ["blocks", "nested", "bfloat16", "fsdp1"])
def test_each_recomputed_call_is_checked_against_its_first_run(tmp_path, wrapping, reentrant):
    on_ranks(2, record_all, tmp_path, wrapping, reentrant)
    for step in (0, 1):
        rows = calls(tmp_path / "recomputed", step)
        first = [rows[row["forward"]] for row in rows if row["phase"] == "recompute"]
        layers = [row["module"] for row in first if row["op"].startswith(("torch.nn.functional.", "torch.tanh"))]
        assert layers == [f"{block}.body.{layer}" for block in (2, 1) for layer in range(5)]
    healthy = trainprobe.compare(tmp_path / "stored", tmp_path / "recomputed")
    assert (healthy.verdict, codes(healthy, "warning")) == ("match", []), healthy.findings
    faulty = trainprobe.compare(tmp_path / "stored", tmp_path / "redrawn")
    assert place(faulty, "phase", "step", "module") == ("backward", 0, "2.body.2")
    assert set(codes(faulty, "error")) == {"recomputation-differs"}
