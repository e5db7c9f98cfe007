"""Digests of bits on an accelerator, and a job that is resumed on one."""

import copy

import pytest
import torch

import trainprobe
from tests.runs import codes, data, mlp, place
from tests.simulated import on_device
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints


@on_device
def test_every_float_tensor_gets_a_digest():
    for name in ("float32", "bfloat16", "float16", "float8_e4m3fn"):
        for size in (8, 3000):
            tensors = [torch.full((size,), value).to(getattr(torch, name)) for value in (0, 0, 0, torch.nan, torch.nan)]
            tensors[2].view(torch.uint8)[-1] ^= 0x80
            tensors[4].view(torch.uint8)[0] ^= 0x80 if "8" in name else 1
            table = Fingerprints()
            first, again, *others = table.collect([table.add(tensor.to("npu")) for tensor in tensors]).bits
            assert first == again != 0 and len({first, *others}) == 4, (name, size)


def train(run, device, steps, checkpoint=None, *, flips=False):
    torch.manual_seed(0)
    model = mlp(torch.nn.Linear(32, 700), torch.nn.Tanh(), torch.nn.Linear(700, 700), torch.nn.Linear(700, 32)).to(
        device
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def flip(*_):
        optimizer.state[model[3].weight]["exp_avg"].view(torch.int32)[501, 3] ^= 1

    for part, state in zip((model, optimizer), copy.deepcopy(checkpoint or ()), strict=False):
        part.load_state_dict(state)
    if flips:
        optimizer.register_step_post_hook(flip)
    with trainprobe.record(run, steps=f"{len(steps) - 2}-"):
        for step in steps:
            if step == steps[-2]:
                saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            model(data(step).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return saved


@pytest.mark.acceptance
@on_device
def test_a_flipped_bit_in_the_optimizers_state(tmp_path):
    for name in ("bench", "rerun", "target"):
        train(tmp_path / name, "npu", range(2), flips=name == "target")
    assert trainprobe.compare(tmp_path / "bench", tmp_path / "rerun", exact=True).verdict == "match"
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target", exact=True)
    assert place(result, "step", "phase", "module") == (0, "optimizer", "3")


@pytest.mark.acceptance
@on_device
def test_a_resume_on_another_device_matches_but_not_exactly(tmp_path):
    train(tmp_path / "target", "npu", range(3, 5), train(tmp_path / "bench", "cpu", range(5)))
    result = trainprobe.compare(tmp_path / "bench", tmp_path / "target")
    assert (result.verdict, result.compared["offset"]) == ("match", 3), result.findings
    assert "bits-unknown" in codes(trainprobe.compare(tmp_path / "bench", tmp_path / "target", exact=True))
