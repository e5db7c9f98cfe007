"""What a recording holds."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from tests.runs import Lambda, calls, codes, data, fit, marker, mlp, place, steps, tensors
from tests.suite.kernels import Kernel, OtherKernels


def test_a_call_has_its_place_arguments_dataflow_and_fingerprint(record):
    def scaled(x):
        return F.leaky_relu(x, 0.3)

    model = mlp(Lambda(scaled))
    expected = scaled(model[0](data())).norm().item()
    run = record(fit, model)
    (call,) = calls(run, op="torch.nn.functional.leaky_relu", phase="forward")
    assert (call["module"], call["file"], call["source"]) == ("1", __file__, "return F.leaky_relu(x, 0.3)")
    assert call["line"] == scaled.__code__.co_firstlineno + 1
    assert json.loads(call["args"]) == {"negative_slope": 0.3}
    stored = tensors(run)
    assert calls(run)[stored[call["inputs"][0]]["call"]]["op"] == "torch.nn.functional.linear"
    output = stored[call["outputs"][0]]
    assert (output["shape"], output["dtype"], output["norm"]) == ("12x32", "float32", pytest.approx(expected))
    assert [row["op"] for row in calls(run, phase="backward", forward=call["call"])] == [call["op"]]
    assert [row["output_names"] for row in calls(run, phase="backward", kind="module", module="1")] == ["x"]
    weights = ["0.bias", "0.weight", "2.bias", "2.weight"]
    assert sorted(row["name"] for row in stored if row["role"] == "parameter") == weights
    for kind in ("gradient", "update"):
        assert sorted(row["output_names"] for row in calls(run, kind=kind)) == weights
    assert [row["shape"] for row in stored if row["role"] == "input"] == ["12x16"]


def test_the_first_three_steps_are_the_default(record):
    assert steps(record(fit, mlp(), 5)) == [0, 1, 2]


def test_repeated_forward_passes_are_micro_steps(record):
    run = record(fit, mlp(), 2, lambda model, batch: sum(model(batch * n).sum() for n in (1, 2, 3)))
    assert steps(run) == [0, 1]
    assert [row["micro_step"] for row in calls(run, 1, kind="module", module="", phase="forward")] == [
        0,
        1,
        2,
    ]


def test_without_an_optimizer_each_forward_pass_is_a_step(record):
    def infer(model):
        with torch.no_grad():
            return [model(data(step)) for step in range(6)]

    bench = record(infer, mlp(), steps="1,4-")
    assert steps(bench) == [1, 4, 5]
    assert trainprobe.compare(bench, record(infer, mlp(), steps="1,4-")).verdict == "match"
    faulty = trainprobe.compare(bench, record(infer, mlp(nn.SiLU()), steps="1,4-"))
    assert place(faulty, "step", "op") == (1, "torch.nn.functional.silu")


def test_weights_that_the_script_updates_itself(record):
    def by_hand(rate, through_data, decay=None):
        model = mlp()
        for step in range(3):
            model(data(step)).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    (weight.data if through_data else weight).sub_(weight.grad, alpha=rate)
                    if decay:
                        weight.mul_(decay)
            model.zero_grad()

    bench = record(by_hand, 0.1, False)
    assert trainprobe.compare(bench, record(by_hand, 0.1, True)).verdict == "match"
    faulty = trainprobe.compare(bench, record(by_hand, 0.11, False))
    assert place(faulty, "phase", "step", "op") == ("optimizer", 0, "torch.Tensor.sub_")
    decayed = trainprobe.compare(bench, record(by_hand, 0.1, False, 0.999))
    assert place(decayed, "step", "op") == (0, "torch.Tensor.mul_")


def test_a_model_of_bare_tensors(record):
    def job(activation):
        weight = data(9).t().clone().requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(3):
            activation(data(step) @ weight).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    bench = record(job, torch.tanh)
    assert trainprobe.compare(bench, record(job, torch.tanh)).verdict == "match"
    assert place(trainprobe.compare(bench, record(job, torch.sin)), "step", "op") == (0, "torch.sin")


def test_several_optimizers_share_a_step(record):
    def adversaries():
        generator, critic = mlp(), nn.Linear(8, 1)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (critic, generator)]
        for step in range(2):
            for optimizer in optimizers:
                critic(generator(data(step))).mean().backward()
                optimizer.step()

    run = record(adversaries)
    assert steps(run) == [0, 1]
    assert [len(calls(run, step, kind="update")) for step in (0, 1)] == [6, 6]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales losses only on CUDA")
def test_a_step_that_gradscaler_skips_still_counts(record):
    def job():
        model = mlp()
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), lr=0.1),
            torch.amp.GradScaler("cpu", 2.0**22, 2, 2**-10),
        )
        for step in range(3):
            with torch.autocast("cpu", torch.float16):
                loss = model(data(step)).float().square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    run = record(job)
    assert [marker(run, step)["update_skipped"] for step in steps(run)] == [True, False, False]
    assert trainprobe.compare(run, record(job)).verdict == "match"


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.LBFGS])
def test_passes_inside_an_optimizers_closure_are_seen(optimizer, record):
    def job(model):
        stepper = optimizer(model.parameters(), lr=0.1)
        for step in range(2):

            def closure(step=step):
                stepper.zero_grad()
                loss = model(data(step)).square().mean()
                loss.backward()
                return loss

            stepper.step(closure)

    bench = record(job, mlp())
    assert (steps(bench), len(calls(bench, kind="update"))) == ([0, 1], 4)
    assert place(trainprobe.compare(bench, record(job, mlp(nn.SiLU()))), "step", "module") == (0, "1")


def test_a_long_evaluation_is_cut_short_and_says_so(record):
    def loss_of(model, batch):
        with torch.no_grad():
            model.eval()
            total = sum(nn.MSELoss()(model(data(number)), batch[:, :8]) for number in range(30))
        total.item()
        return model.train()(batch).sum()

    run = record(fit, mlp(), 1, loss_of)
    assert len(calls(run, kind="module", op="torch.nn.Sequential", phase="forward")) == 5
    assert marker(run)["notes"] == ["only the first 4 passes of an evaluation are recorded"]
    assert trainprobe.compare(run, record(fit, mlp(), 1, loss_of)).verdict == "match"


def test_paths_are_those_of_the_whole_model_when_only_its_parts_are_called(record):
    model = nn.ModuleDict({"body": mlp(), "head": nn.Linear(8, 2)})
    run = record(fit, model, 1, lambda model, batch: model.head(model.body(batch)).sum())
    assert [row["module"] for row in calls(run, op="torch.nn.functional.linear", phase="forward")] == [
        "body.0",
        "body.2",
        "head",
    ]


def test_writes_through_views_and_data_are_followed(record):
    def rewrite(scale):
        def function(x):
            x = x.clone()
            x[:, :4].mul_(scale)
            x.data[:, 4:8] += 1
            filled = torch.empty_like(x)
            filled[:, :16] = x[:, 16:]
            filled[:, 16:] = x[:, :16]
            return F.relu(filled + x, inplace=True)

        return mlp(Lambda(function))

    model = rewrite(2.0)
    expected = model[1](model[0](data())).norm().item()
    bench = record(fit, model)
    (module,) = calls(bench, kind="module", module="1", phase="forward")
    assert tensors(bench)[module["outputs"][0]]["norm"] == pytest.approx(expected)
    assert trainprobe.compare(bench, record(fit, rewrite(2.0))).verdict == "match"
    assert place(trainprobe.compare(bench, record(fit, rewrite(2.01))), "op") == ("torch.Tensor.mul_",)


def test_a_buffer_that_is_filled_piece_by_piece(record):
    def job(kernel):
        def halves(x):
            out = torch.empty(12, 12)
            for rows in (slice(0, 6), slice(6, 12)):
                torch.mm(x[rows].detach(), x.detach().t(), out=out[rows])
            return out @ x

        model = mlp(Lambda(halves))
        with OtherKernels(model, kernel):
            fit(model)

    bench = record(job, None)
    comparison = trainprobe.compare(bench, record(job, Kernel("mm", "1", lambda out, args: out.mul_(1.001))))
    assert place(comparison, "op", "step") == ("torch.mm", 0)
    assert len(comparison.findings) == 1


@pytest.mark.parametrize("level", ["api", "module"])
def test_optimizers_that_step_inside_backward(level, record):
    def job(rate):
        model = mlp()
        optimizers = {weight: torch.optim.SGD([weight], lr=rate) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for step in range(2):
            model(data(step)).square().mean().backward()
            model.zero_grad()

    bench = record(job, 0.1, level=level)
    assert [len(calls(bench, step, kind="update")) for step in steps(bench)] == [4, 4]
    assert place(trainprobe.compare(bench, record(job, 0.2, level=level)), "phase", "step") == ("optimizer", 0)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_tied_weight_has_one_name_and_one_gradient(autocast, record):
    def job(autocast):
        first, second = nn.Linear(32, 32), nn.Linear(32, 32)
        second.weight = first.weight
        for layer in (first, second):
            nn.init.constant_(layer.bias, 0.1)
        first.weight.data.copy_(data().t().repeat(2, 3)[:, :32] / 6)
        cast = torch.autocast("cpu", enabled=autocast)
        return fit(mlp(first, nn.Tanh(), second), 3, cast(lambda model, batch: model(batch).float().square().mean()))

    run = record(job, autocast)
    (gradient,) = calls(run, kind="gradient", output_names="1.weight")
    assert gradient["input_names"] == "parameter,part.0,part.1"
    assert trainprobe.compare(record(job, False), run).verdict == "match"


class Cube(torch.autograd.Function):
    slope, offset = 3.0, 0.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        out.numpy()[:] = x.detach().numpy() ** 3 + Cube.offset  # as a custom kernel would, unseen
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Cube.slope * ctx.saved_tensors[0] ** 2


cube = Cube.apply  # bound before recording begins


@pytest.mark.parametrize(("setting", "value", "phase"), [("slope", 3.01, "backward"), ("offset", 1e-3, "forward")])
def test_custom_autograd_functions(setting, value, phase, record, monkeypatch):
    bench = record(fit, mlp(Lambda(cube)))
    assert trainprobe.compare(bench, record(fit, mlp(Lambda(cube)))).verdict == "match"
    monkeypatch.setattr(Cube, setting, value)
    comparison = trainprobe.compare(bench, record(fit, mlp(Lambda(cube))))
    assert place(comparison, "phase", "module", "op") == (phase, "1", f"{__name__}.Cube")


GAINS = {"forward": 2.0, "backward": 2.0}


class _TwiceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.probe_test.twice(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * GAINS["backward"]


# The form of torch.library that every supported release has; custom_op builds on it.
library = torch.library.Library("probe_test", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * GAINS["forward"], "CPU")
library.impl("twice", _TwiceGradient.apply, "Autograd")
twice = torch.ops.probe_test.twice


@pytest.mark.parametrize("phase", GAINS)
def test_library_operators(phase, record, monkeypatch):
    bench = record(fit, mlp(Lambda(twice)))
    monkeypatch.setitem(GAINS, phase, 2.001)
    comparison = trainprobe.compare(bench, record(fit, mlp(Lambda(twice))))
    assert place(comparison, "phase", "op") == (phase, "torch.ops.probe_test.twice")


@pytest.mark.parametrize("level", ["api", "module"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_checked_against_the_forward_pass(reentrant, level, record):
    def job(preserve):
        block = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.3), nn.Tanh())
        nn.init.eye_(block[0].weight), nn.init.zeros_(block[0].bias)
        options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
        holder = Lambda(lambda x: block(x) if preserve is None else checkpoint(block, x, **options))
        holder.block = block
        return fit(mlp(holder))

    bench = record(job, None, level=level)
    assert trainprobe.compare(bench, record(job, True, level=level)).verdict == "match"
    comparison = trainprobe.compare(bench, record(job, False, level=level))
    assert place(comparison, "phase", "step", "module") == ("backward", 0, "1.block.1")
    assert codes(comparison, "error") == ["recomputation-differs"]


def test_module_level_records_no_api_call_and_names_the_module(record):
    bench = record(fit, mlp(), level="module")
    assert not calls(bench, kind="api")
    comparison = trainprobe.compare(bench, record(fit, mlp(nn.GELU("tanh")), level="module"))
    assert place(comparison, "phase", "module", "op") == ("forward", "1", "torch.nn.GELU")


def test_a_tensor_is_saved_by_name(record):
    from safetensors.torch import load_file

    def job(extra):
        def loss_of(model, batch):
            output = model(batch)
            trainprobe.save("margins", torch.from_numpy(output.detach().numpy() + extra))
            return output.square().mean()

        return fit(mlp(), 1, loss_of)

    job(0)  # does nothing, and no harm, outside a recording
    bench = record(job, 0)
    (saved,) = calls(bench, kind="saved")
    stored = load_file(f"{bench}/rank0/step0/{tensors(bench)[saved['inputs'][0]]['whole']}")
    assert torch.equal(stored[str(saved["inputs"][0])], mlp()(data()))
    comparison = trainprobe.compare(bench, record(job, 0.5))
    assert place(comparison, "op") == ("trainprobe.save",)
    assert "margins" in comparison.findings[0].message
    assert comparison.findings[0].evidence["elements"]["max_abs_error"] == pytest.approx(0.5)


def test_whole_tensors_are_kept_for_matching_modules_only(record, capsys):
    run = record(fit, mlp(), tensors="2")
    stored = tensors(run)
    kept = {
        row["module"]
        for row in calls(run, kind="api")
        if all(stored[n]["whole"] for n in row["outputs"] + row["inputs"])
    }
    assert kept == {"2"}
    record(fit, mlp(), tensors="nowhere")
    assert capsys.readouterr().err.count("matched no module") == 1


def test_dropout_can_be_turned_off_everywhere(record):
    def job():
        torch.manual_seed(0)
        layer, recurrent = nn.TransformerEncoderLayer(16, 2, dropout=0.5), nn.LSTM(16, 16, 2, dropout=0.5)
        scripted = torch.jit.script(nn.Dropout(0.5))
        return [scripted(recurrent(layer(data()))[0]).sum().item() for _ in range(5)]

    record(job, dropout=False)
    assert len(set(record.result)) == 1
    assert len(set(job())) == 5


def test_an_exception_flushes_the_step_in_progress(tmp_path):
    weights = [1.0]
    with pytest.raises(IndexError), trainprobe.record(tmp_path):
        fit(mlp(), 3, lambda model, batch: model(batch).sum() * weights.pop())
    assert [marker(tmp_path, step)["complete"] for step in steps(tmp_path)] == [True, False]
    assert "step-unfinished" in codes(trainprobe.compare(tmp_path, tmp_path))


@pytest.mark.parametrize("level", ["api", "module"])
@pytest.mark.parametrize("kinds", ["nn", "rr", "nr", "np", "pr", "N", "R"])
def test_one_input_goes_twice_through_a_checkpointed_module_with_dropout(kinds, level, record):
    """p is plain, r reentrant and n not. A capital is one checkpoint around both passes."""

    def job(kinds):
        model = mlp(nn.Dropout(0.3))

        def loss_of(model, batch):
            batch.requires_grad_()
            if kinds in "NR":
                total = checkpoint(lambda x: 0 + model(x) + model(x), batch, use_reentrant=kinds == "R")
                return total.square().mean()
            passes = (model(batch) if k == "p" else checkpoint(model, batch, use_reentrant=k == "r") for k in kinds)
            return sum(passes).square().mean()

        fit(model, 2, loss_of)

    comparison = trainprobe.compare(record(job, "pp", level=level), record(job, kinds, level=level))
    assert (comparison.verdict, codes(comparison)) == ("match", [])


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_script_without_modules_has_its_forward_pass_recorded(make, has_optimizer, record):
    def job(activation, rate=0.1):
        weight = make(data(9).t().clone())
        optimizer = torch.optim.SGD([weight], lr=rate) if has_optimizer else None
        for step in range(5):
            activation(data(step) @ weight).mean().backward()
            if optimizer is not None:
                optimizer.step()
            else:
                with torch.no_grad():
                    weight.sub_(weight.grad, alpha=rate)
            weight.grad = None

    bench = record(job, torch.tanh)
    assert [len(calls(bench, step, op="torch.tanh", phase="forward")) for step in steps(bench)] == [1, 1, 1]
    assert codes(trainprobe.compare(bench, record(job, torch.tanh))) == []
    assert place(trainprobe.compare(bench, record(job, torch.sin)), "step", "op") == (0, "torch.sin")
    assert place(trainprobe.compare(bench, record(job, torch.tanh, 0.2)), "step", "phase") == (0, "optimizer")
    assert torch._C._len_torch_function_stack() == 0


class Legacy(nn.Module):
    """Its memory comes from a constructor that no mode sees."""

    def __init__(self, garbage):
        super().__init__()
        memory = torch.Tensor(8, 8)
        memory.numpy()[:] = garbage
        self.weight = nn.Parameter(memory)
        self.weight.data.uniform_(-0.1, 0.1)

    def forward(self, x):
        return x @ self.weight


def _orthogonal(garbage):
    layer = nn.Linear(8, 8)
    memory = torch.empty(8, 8)
    memory.numpy()[:] = garbage
    layer.weight = nn.Parameter(memory)
    nn.init.orthogonal_(layer.weight)
    return layer


def _initialised_before_it_is_registered(garbage):
    layer = nn.Linear(8, 8)
    layer.weight = nn.init.xavier_uniform_(nn.Parameter(torch.full((8, 8), garbage)))
    return layer


BUILT = {
    "linear": lambda garbage: nn.Linear(8, 8),
    "lazy": lambda garbage: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "attention": lambda garbage: nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0),
    "recurrent": lambda garbage: nn.GRUCell(8, 8),
    "legacy": Legacy,
    "orthogonal": _orthogonal,
    "inside-a-module": lambda garbage: Lambda(lambda x: nn.Linear(8, 8)(x) + nn.Embedding(2, 8, 0).weight.sum(0)),
    "noise": lambda garbage: Lambda(lambda x: x + x.new(x.size()).normal_()),
    "unregistered": _initialised_before_it_is_registered,
}


@pytest.mark.parametrize("name", BUILT)
def test_memory_that_an_initialiser_will_overwrite_is_not_compared(name, record):
    def job(garbage, seed=0):
        def loss_of(model, batch):
            output = model(batch)
            torch.manual_seed(seed)
            for size in (8, 16, 24, 64, 96, 192):  # the allocator hands these out again
                [torch.Tensor(size).numpy().fill(garbage) for _ in range(8)]
            return BUILT[name](garbage)(output).sin().mean()

        fit(mlp(), 2, loss_of)

    bench = record(job, 1.0)
    assert codes(trainprobe.compare(bench, record(job, float("nan")))) == []
    assert trainprobe.compare(bench, record(job, 1.0, 1)).verdict != "match"


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_recurrent_call_has_the_names_of_its_overload(layer, is_packed, record):
    model, x = layer(3, 4, num_layers=2, batch_first=True), torch.ones(2, 5, 3)
    run = record(model, torch.nn.utils.rnn.pack_padded_sequence(x, [5, 3], batch_first=True) if is_packed else x)
    (call,) = (call for call in calls(run, kind="api") if call["op"] in ("torch.lstm", "torch.gru", "torch.rnn_tanh"))
    expected = {"has_biases": True, "num_layers": 2, "dropout": 0.0, "train": True, "bidirectional": False}
    assert json.loads(call["args"]) == expected | ({} if is_packed else {"batch_first": True})
    assert call["input_names"].startswith("data,batch_sizes,hx" if is_packed else "input,hx")
