"""The simulated accelerator has the habits that the other tests rely on."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.simulated import on_device, run_python


def added(action):
    from torch_npu import simulation

    before = simulation.counts()
    action()
    changes = {name: value - before[name] for name, value in simulation.counts().items()}
    return {name: value for name, value in changes.items() if value and "bytes" not in name}


@on_device
def test_it_counts_kernels_copies_and_memory():
    from torch_npu import simulation

    x = torch.ones(4, 256, device="npu")
    assert type(x) is torch.Tensor and simulation.counts()["live_bytes"] == 4096
    assert added(lambda: x.view(-1)[::2].unfold(0, 2, 2).t()) == {}
    assert added(lambda: (x @ x.t()).exp()) == {"kernels": 2}
    assert added(x.cpu) == added(x[0, 0].item) == {"to_host": 1, "synchronisations": 1}
    assert added(x.nonzero) == {"kernels": 1, "synchronisations": 1}
    assert added(lambda: torch.ones(2).pin_memory().to("npu", non_blocking=True)) == {"to_device": 1}
    simulation.reset_peak()
    x + x
    assert (torch.npu.memory_allocated(), torch.npu.max_memory_allocated()) == (4096, 8192)
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(256)


@on_device
def test_blocks_of_the_rounded_size_do_not_overlap():
    tensors = [torch.empty(1, device="npu") for _ in range(50)]
    assert torch.tensor(sorted(tensor.data_ptr() for tensor in tensors)).diff().min() >= 512


@on_device
def test_its_kernels_give_the_cpus_values_on_autograds_own_thread():
    torch.npu.conv.allow_hf32 = False

    def gradient(device):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.LayerNorm(8))
        x = layers.to(device)(torch.randn(2, 3, 10, 10).to(device))
        x.register_hook(lambda _: threads.append(threading.current_thread()))
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        assert "Flash" in attended.grad_fn.name()
        attended.square().sum().backward()
        return layers[0].weight.grad.cpu()

    threads = []
    assert gradient("cpu").equal(gradient("npu"))
    assert threads[0] is threading.main_thread() is not threads[1]


@on_device
def test_a_module_moves_its_parameters_in_place():
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    assert layer.npu().weight is weight and weight.is_npu
    assert layer.cpu().weight is weight and weight.is_cpu


@on_device
def test_the_switches():
    from torch_npu import simulation

    x, one = torch.full((1, 1), 1 + 2**-11 + 2**-14, device="npu"), torch.ones(1, 1, device="npu")
    assert (x @ one).item() == x.item() and x.double().dtype == torch.float64
    assert F.conv1d(x[None], one[None]).item() == 1 + 2**-11
    with simulation.configured(silent_hf32=True, no_float64=True, poison=255, unsupported=[("take", torch.bfloat16)]):
        assert (x @ one).item() == 1 + 2**-11 and not torch.npu.matmul.allow_hf32
        assert x.double().dtype == torch.float32
        assert torch.empty(3, device="npu").isnan().all()
        x.take(one.long() - 1)
        with pytest.raises(RuntimeError, match="not implemented for bfloat16"):
            x.bfloat16().take(one.long() - 1)
    assert (x @ one).item() == x.item()
    torch.npu.matmul.allow_hf32 = True
    assert F.linear(x, one, one[0]).item() == 2 + 2**-11


@pytest.mark.parametrize("wait", ["device", "stream", "event"])
@on_device
def test_a_non_blocking_copy_lands_when_the_host_waits_for_it(wait):
    host, stream = torch.zeros(3).pin_memory(), torch.npu.Stream()
    with torch.npu.stream(stream):
        early = stream.record_event()
        host.copy_(torch.ones(3, device="npu"), non_blocking=True)
        event = torch.npu.Event()
        event.record()
    early.synchronize()
    torch.npu.current_stream().synchronize()
    assert host.is_pinned() and host.sum() == 0
    {"device": torch.npu, "stream": stream, "event": event}[wait].synchronize()
    assert host.sum() == 3


@on_device
def test_it_counts_reads_across_streams_that_nothing_orders():
    x, side = torch.ones(3, device="npu"), torch.npu.Stream()
    with torch.npu.stream(side):
        assert added(x.exp) == {"kernels": 1, "unordered_reads": 1}
        side.wait_stream(torch.npu.default_stream())
        assert added(x.exp) == {"kernels": 1}


@on_device
def test_a_captured_step_takes_effect_in_each_replay():
    weight, x = torch.ones(2, device="npu", requires_grad=True), torch.ones(2, device="npu")
    optimizer, graph = torch.optim.SGD([weight], 1.0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        loss = (weight * x).sum()
        loss.backward()
        optimizer.step()
        for forbidden in (torch.npu.synchronize, loss.item, x.cpu, torch.ones(2).npu):
            with pytest.raises(RuntimeError, match="capturing"):
                forbidden()
    assert weight.tolist() == [1, 1]
    graph.replay()
    x.fill_(3)
    graph.replay()
    assert weight.tolist() == [-3, -3]


@on_device
def test_its_random_numbers_are_its_own():
    torch.manual_seed(0)
    host_state, state, ones = torch.get_rng_state(), torch.npu.get_rng_state(), torch.ones(99, device="npu")
    first, mask = torch.rand(9, device="npu"), F.dropout(ones)
    assert torch.get_rng_state().equal(host_state) and not first.cpu().equal(torch.rand(9))
    assert not F.dropout(ones).equal(mask)
    torch.npu.set_rng_state(state)
    assert torch.rand(9, device="npu").equal(first) and F.dropout(ones).equal(mask)
    assert torch.rand(9, device="npu", generator=torch.Generator("npu").manual_seed(0)).equal(first)


@on_device
def test_autocast_and_the_loss_scale():
    layer, scaler = torch.nn.Linear(4, 4).npu(), torch.npu.amp.GradScaler(2.0**20)
    with torch.autocast("npu"):
        y = layer(torch.ones(2, 4, device="npu"))
        assert (y.dtype, y.softmax(-1).dtype, y.exp().dtype) == (torch.float16, torch.float32, torch.float32)
        scaler.scale(y.sum()).backward()
    scaler.step(torch.optim.AdamW(layer.parameters(), fused=True))
    scaler.update()
    assert scaler.get_scale() == 2.0**19 and layer.weight.isfinite().all()


@on_device
def test_collectives():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    x, gathered = torch.ones(2, device="npu"), torch.zeros(2, device="npu")
    dist.all_reduce(x)
    dist.all_gather_into_tensor(gathered, x)
    dist.barrier()
    assert gathered.tolist() == [1, 1]


def test_a_failure_in_the_child_fails_the_test(tmp_path):
    source = "from tests.simulated import on_device\n@on_device\ndef test_it():\n    x = 1\n    assert x == 2\n"
    (tmp_path / "test_failing.py").write_text(source)
    done = run_python("-m", "pytest", "test_failing.py", cwd=tmp_path)
    assert done.returncode == 1 and "assert 1 == 2" in done.stdout, done.stdout
