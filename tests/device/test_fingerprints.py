"""What taking fingerprints costs a device, and that its habits do not reach them."""

import gc

import pytest
import torch
from torch import nn

import trainprobe
from tests.fingerprints.ways import check, random
from tests.runs import codes, place
from tests.simulated import on_device
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints

MIB = 1 << 20


def counted(work):
    """What `work` adds to the device's counters."""
    from torch_npu import simulation

    gc.collect()
    simulation.reset_peak()
    before = simulation.counts()
    work()
    return {name: count - before[name] for name, count in simulation.counts().items()}


def transformer(device, width=64, dtype=torch.float32, change=lambda model: None):
    """Its training step."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(100, width), *layers, nn.Linear(width, 100)).to(device, dtype)
    change(model)
    optimizer, batches = torch.optim.AdamW(model.parameters(), foreach=False), torch.Generator().manual_seed(1)

    def step():
        tokens = torch.randint(100, (4, 32), generator=batches).to(device)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def recorded(run, step, count=2):
    with trainprobe.record(run):
        for _ in range(count):
            step()
    return run


@pytest.mark.parametrize("habit", ["plain", "hf32", "silent_hf32"])
@on_device
def test_they_are_exact_whatever_the_device_rounds(habit):
    from torch_npu import simulation

    torch.npu.matmul.allow_hf32 = habit == "hf32"
    simulation.configure(silent_hf32=habit == "silent_hf32", no_float64=True, poison=255)
    table, shapes = Fingerprints(), [(3,), (70_000,), (40, 300), (40, 300), (1100, 1100)]
    tensors = [
        random(seed, *shape).to(dtype) for seed, shape in enumerate(shapes) for dtype in (torch.float32, torch.half)
    ]
    with torch.autocast("npu"):
        indices = [table.add(tensor.npu()) for tensor in tensors]
    for index, tensor in zip(indices, tensors, strict=True):
        check(table, index, tensor, has_bits=True)


@on_device
def test_rounding_that_no_setting_admits_is_blamed_on_a_product_and_not_on_a_weight(tmp_path):
    from torch_npu import simulation

    bench = recorded(tmp_path / "cpu", transformer("cpu"))
    simulation.configure(silent_hf32=True, no_float64=True)
    assert place(trainprobe.compare(bench, recorded(tmp_path / "npu", transformer("npu"))), "module") == (
        "1.self_attn",
    )


@on_device
def test_operators_that_ascend_may_lack_for_bfloat16_are_not_needed(tmp_path):
    from torch_npu import simulation

    simulation.configure(unsupported=[("take", torch.bfloat16), ("aminmax", torch.bfloat16)])
    runs = [recorded(tmp_path / device, transformer(device, dtype=torch.bfloat16)) for device in ("cpu", "npu")]
    assert codes(trainprobe.compare(*runs)) == []
    step = transformer("npu", dtype=torch.bfloat16)
    with trainprobe.monitor(tmp_path / "monitored"):
        step()


@pytest.mark.parametrize(("width", "dtype"), [(64, torch.float32), (256, torch.bfloat16)])
@on_device
def test_a_recorded_step_launches_few_kernels_and_does_not_wait_between_them(width, dtype, tmp_path):
    step = transformer("npu", width, dtype)
    step()
    plain = counted(step)
    with trainprobe.record(tmp_path):
        step()
        own = counted(step)
    assert own["kernels"] <= 10 * plain["kernels"]
    assert own["synchronisations"] <= plain["synchronisations"] + 5  # four before the pass, to describe its batch


@pytest.mark.parametrize("allows_hf32", [False, True])
@on_device
def test_little_device_memory_is_used_and_none_is_kept(allows_hf32):
    torch.npu.matmul.allow_hf32 = allows_hf32
    large = [torch.ones(4 * MIB).bfloat16(), torch.ones(2048, 2048), torch.ones(70_000, 32).long()]
    large += [torch.ones(40, 70_000).half(), torch.ones(8, 512, 8, 128).transpose(1, 2)]
    tensors = [tensor.npu() for tensor in [*(torch.ones(200, 200 + n) for n in range(40)), *large]]

    def read():
        table = Fingerprints()
        table.collect([table.add(tensor) for tensor in tensors])

    used = counted(read)
    assert used["peak_bytes"] <= 32 * MIB and used["live_bytes"] == 0


@on_device
def test_a_flat_shard_costs_in_proportion_to_its_size_and_nothing_is_made_on_the_host():
    def read(size):
        tensor, table = torch.ones(size).bfloat16().npu(), Fingerprints()
        return counted(lambda: table.collect([table.add(tensor)]))

    _, one, three = read(MIB), read(MIB), read(3 * MIB)
    assert three["kernels"] <= 3 * one["kernels"] and three["to_device"] == one["to_device"] <= 3
    assert three["peak_bytes"] < one["peak_bytes"] + MIB


@on_device
def test_the_weights_are_uploaded_once_in_a_step():
    table, tensor = Fingerprints(), torch.ones(1100, 1100).npu()
    table.add(tensor)
    assert counted(lambda: table.add(tensor))["to_device"] == 0


@on_device
def test_a_recording_leaves_no_memory_on_the_device(tmp_path):
    step = transformer("npu")
    step()
    gc.disable()  # it is freed at once, not when Python next looks for cycles
    assert counted(lambda: recorded(tmp_path, step))["live_bytes"] == 0


@on_device
def test_nothing_that_one_stream_wrote_is_read_on_another(tmp_path):
    side = torch.npu.Stream()

    def on_another_stream(model):
        def forward(x, real=model[2].forward):
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                result = real(x)
            torch.npu.current_stream().wait_stream(side)
            return result

        model[2].forward = forward

    step = transformer("npu", change=on_another_stream)
    assert counted(step)["unordered_reads"] == 0
    step = transformer("npu", change=on_another_stream)
    assert counted(lambda: recorded(tmp_path / "npu", step))["unordered_reads"] == 0
    assert codes(trainprobe.compare(recorded(tmp_path / "cpu", transformer("cpu")), tmp_path / "npu")) == []


@on_device
def test_equal_bits_are_equal_whatever_was_read_beside_them(tmp_path):
    from trainprobe.analysis.compare.distance import EQUAL, distance
    from trainprobe.store.folder import Folder
    from trainprobe.store.steps.step import Step

    runs = [recorded(tmp_path / name, transformer("npu"), 1) for name in "ab"]
    bench, target = (Step(Folder(run / "rank0" / "step0")).tensors for run in runs)
    weight = bench.name.index("3.weight")
    target.sketch[weight] *= 1 + 1e-5
    assert distance(bench, weight, target, weight) is EQUAL and bench.identity(weight) == target.identity(weight)
    target.bit_digest[weight] += 1
    assert distance(bench, weight, target, weight).relative > 1e-6


@pytest.mark.parametrize(
    ("fill", "shift", "expected"), [(-2e38, 0, "match"), (-1e37, 0, "match"), (-2e38, 1, "diverged")]
)
@on_device
def test_a_mask_so_large_that_its_sketch_overflows(tmp_path, fill, shift, expected):
    from tests.device.kernels import model_with, train

    def job(device, shift):
        def attention(module, x):
            mask = torch.full((len(x), len(x)), fill, device=x.device).triu(1 + shift)
            return (x @ module.weight @ x.t() / 8 + mask).softmax(-1) @ x

        with trainprobe.record(tmp_path / device):
            train(model_with(attention, device))
        return tmp_path / device

    comparison = trainprobe.compare(job("cpu", 0), job("npu", shift))
    assert comparison.verdict == expected, comparison.findings
