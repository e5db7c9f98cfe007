"""Planted overflows, and healthy infinities, in one PyTorch process."""

import functools
import json
import math
import shlex

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainprobe
from tests.runs import ROOT, Lambda, cli, data, fit, mlp, run_command

INF = math.inf
LEVELS = ["api", pytest.param("module", marks=pytest.mark.acceptance)]
FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)
AND_PADDING = FUTURE | (torch.arange(12) < 2)  # padded on the left, so the first two queries see nothing


def place(trace):
    assert trace.verdict == "non-finite", trace.findings
    return trace.findings[0].code, trace.origin["phase"], trace.origin["module"], trace.origin["op"].split(".")[-1]


def attend(x, hidden):
    return (x @ x.T).masked_fill(hidden, -INF).softmax(-1) @ x


def attend_by_hand(x, hidden):
    scores = (x @ x.T).masked_fill(hidden, -INF)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ x


def entropy(x):
    logs = (x @ x.T).masked_fill(FUTURE, -INF).log_softmax(-1)
    return x + (logs.exp() * logs).sum(-1, keepdim=True)


def overflow_under_a_mask(x):
    large = (x * 150).half()
    return (large @ large.T).masked_fill(FUTURE, -INF).softmax(-1).float() @ x


def after_a_harmless_nan(x):
    with torch.no_grad():
        gate = torch.where(x > 0, x.log(), 0.0)
    return (x + gate) / x.relu().floor()


def write_in_place(x):
    x = x.clone()
    x[3, 2:4] = x[3, 2:4].mul(0).reciprocal()
    return x


class Unsafe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.relu())
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]


PLANTED = {
    "log of 0": (lambda x: x.relu().log(), "log-of-zero", "forward", "log"),
    "log of a softmax": (lambda x: (x * 200).softmax(-1).log(), "log-of-zero", "forward", "log"),
    "negative root": (torch.sqrt, "outside-domain", "forward", "sqrt"),
    "fractional power": (lambda x: x.pow(1.5), "outside-domain", "forward", "pow"),
    "acos": (lambda x: (x * 2).acos(), "outside-domain", "forward", "acos"),
    "division": (lambda x: x / x.relu(), "division-by-zero", "forward", "div"),
    "flushed epsilon": (lambda x: (x.relu().half() + 1e-9).rsqrt().float(), "division-by-zero", "forward", "rsqrt"),
    "exp": (lambda x: (x * 100).exp(), "exp-overflow", "forward", "exp"),
    "exp in float16": (lambda x: (x * 10).half().exp().float(), "exp-overflow", "forward", "exp"),
    "square in float16": (lambda x: (x * 300).half().pow(2).float(), "range-overflow", "forward", "pow"),
    "cast": (lambda x: (x * 1e5).half().float(), "range-overflow", "forward", "half"),
    "scores under a mask": (overflow_under_a_mask, "range-overflow", "forward", "matmul"),
    "masked row": (lambda x: attend(x, AND_PADDING), "masked-row", "forward", "softmax"),
    "masked row by hand": (lambda x: attend_by_hand(x, AND_PADDING), "masked-row", "forward", "sub"),
    "mask by a product": (lambda x: (x @ x.T + FUTURE * -INF).softmax(-1) @ x, "mask-in-arithmetic", "forward", "mul"),
    "entropy of a mask": (entropy, "mask-in-arithmetic", "forward", "mul"),
    "mask into a product": (lambda x: x.masked_fill(x > 1, -INF), "written-constant", "forward", "masked_fill"),
    "empty mean": (lambda x: x + x[x > 99].mean(), "empty-mean", "forward", "mean"),
    "after a harmless NaN": (after_a_harmless_nan, "division-by-zero", "forward", "div"),
    "in place": (write_in_place, "division-by-zero", "forward", "reciprocal"),
    "masked too late": (lambda x: torch.where(x > 0, x.sqrt(), x), "outside-domain", "forward", "sqrt"),
    "root at 0": (lambda x: (x * (x > 0)).sqrt(), "infinite-derivative", "backward", "sqrt"),
    "acos at 1": (lambda x: (x * 99).tanh().acos(), "infinite-derivative", "backward", "acos"),
    "recomputed": (
        lambda x: checkpoint(lambda y: (y * (y > 0)).sqrt(), x, use_reentrant=False),
        *("infinite-derivative", "backward", "sqrt"),
    ),
    "gradient in float16": (lambda x: (x * 1e-4).half().float() * 1e7, "range-overflow", "backward", "float"),
    "custom backward": (Unsafe.apply, "unseen-code", "backward", "Unsafe"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_overflow_is_traced_to_its_call(record, name):
    function, code, phase, op = PLANTED[name]
    trace = trainprobe.overflow(record(fit, mlp(Lambda(function)), 2))
    assert place(trace) == (code, phase, "1", op)
    assert (trace.origin["step"], trace.origin["rank"]) == (0, 0) and trace.origin["line"]
    assert [finding.severity for finding in trace.findings] == ["error"]


@pytest.mark.parametrize("name", ["log of 0", "exp", "masked row", "root at 0", "gradient in float16"])
def test_at_module_level_the_module_is_named(record, name):
    function, _, phase, _ = PLANTED[name]
    trace = trainprobe.overflow(record(fit, mlp(Lambda(function)), 1, level="module"))
    assert place(trace)[1:3] == (phase, "1")
    assert 'level="api"' in trace.findings[0].evidence["command"]


HEALTHY = {
    "causal mask": lambda x: attend(x, FUTURE),
    "softmax by hand": lambda x: attend_by_hand(x, FUTURE),
    "additive mask": lambda x: (x @ x.T + torch.full((12, 12), -INF).triu(1)).softmax(-1) @ x,
    "log of a mask": lambda x: (x @ x.T + (~FUTURE).float().log()).softmax(-1) @ x,
    "two finite masks": lambda x: (x @ x.T + FUTURE * -3e38 + FUTURE * -3e38).softmax(-1) @ x,
    "fused": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], (~FUTURE).float().log())[0],
    "empty rows put right": lambda x: (x @ x.T).masked_fill(AND_PADDING, -INF).softmax(-1).nan_to_num() @ x,
    "a logged ratio": lambda x: (x / x.relu(), x)[1],
    "a saturating function": lambda x: x * (1 / (1 + (x.detach() * 200).exp())),
    "an infinite gradient that ReLU drops": lambda x: x.relu().sqrt(),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_masked_away_is_no_fault(record, name, level):
    trace = trainprobe.overflow(record(fit, mlp(Lambda(HEALTHY[name])), 2, level=level))
    assert all(map(math.isfinite, record.result))
    assert (trace.verdict, trace.origin, trace.findings) == ("finite", None, [])
    assert trace.read["harmless"] or level == "module"


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.softmax = nn.Linear(16, 16), nn.Softmax(-1)

    def forward(self, x, bias):
        return self.softmax(self.inner(x) @ x.T + bias) @ x


@pytest.mark.parametrize("level", ["api", "module"])
def test_a_mask_that_comes_with_the_batch(record, level):
    def train(hidden):
        slopes = torch.arange(12.0).expand(12, 12).masked_fill(hidden, -INF)
        return trainprobe.overflow(record(fit, Masked(), 2, lambda m, x: m(x, slopes).sum(), level=level))

    assert train(FUTURE).findings == []
    code, phase, module, _ = place(train(AND_PADDING))
    assert (code, phase, module) == ("masked-row", "forward", "softmax")


def test_a_weight_may_hold_minus_infinity_on_purpose(record):
    model = mlp()
    with torch.no_grad():
        model[2].bias[3] = -INF
    run = record(fit, model, 3, lambda m, x: F.cross_entropy(m(x), torch.zeros(12, dtype=torch.long)))
    assert trainprobe.overflow(run).findings == []


def test_labels_that_are_all_ignored(record):
    run = record(fit, mlp(), 1, lambda m, x: F.cross_entropy(m(x), torch.full((12,), -100)))
    assert place(trainprobe.overflow(run)) == ("empty-mean", "forward", "", "cross_entropy")


def test_running_statistics_that_overflow_though_the_loss_does_not(record):
    model = mlp(Lambda(lambda x: x * 1000), nn.BatchNorm1d(32)).half()
    run = record(fit, model, 1, lambda m, x: m(x.half()).float().mean(), torch.optim.SGD(model.parameters(), 0.01))
    trace = trainprobe.overflow(run)
    assert math.isfinite(record.result[0]) and place(trace) == ("range-overflow", "forward", "2", "batch_norm")


def test_adams_epsilon_in_float16(record):
    model = mlp().half()
    trace = trainprobe.overflow(record(fit, model, 2, lambda m, x: m(x.half()).float().square().mean()))
    assert place(trace) == ("epsilon-underflow", "optimizer", "0", "step")
    assert trace.origin["step"] == 0 and "float32" in trace.findings[0].advice


@pytest.mark.parametrize("implementation", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_one_element_that_the_optimizer_spoils_in_the_last_step(record, implementation):
    model, keep = mlp(), torch.ones(8, 32)
    keep[5, 17] = 0
    model[2].weight.register_hook(lambda gradient: gradient * keep)
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0, **implementation)
    trace = trainprobe.overflow(record(fit, model, 1, None, optimizer))
    assert model[2].weight.isnan().sum() == 1
    assert place(trace) == ("epsilon-underflow", "optimizer", "2", "step")


def test_a_second_moment_that_overflows_freezes_its_weight(record):
    trace = trainprobe.overflow(record(fit, model := mlp(), 1, lambda m, x: m(x).sum() * 1e21))
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert place(trace)[:2] == ("range-overflow", "optimizer")
    assert "state" in trace.findings[0].evidence["reached"]["what"]


def test_a_learning_rate_that_is_nan(record):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    optimizer.param_groups[0]["lr"] = math.nan
    assert place(trainprobe.overflow(record(fit, model, 1, None, optimizer)))[:2] == ("non-finite-setting", "optimizer")


def test_state_that_was_loaded_with_a_nan(record):
    optimizer = torch.optim.Adam((model := mlp()).parameters())
    fit(model, 1, None, optimizer)
    optimizer.state[model[0].weight]["exp_avg"][5, 7] = math.nan
    trace = trainprobe.overflow(record(fit, model, 1, None, optimizer))
    assert place(trace)[:3] == ("non-finite-weight", "optimizer", "0")


@pytest.mark.parametrize("value", [math.nan, INF])
@pytest.mark.parametrize("level", ["api", "module"])
def test_a_batch_and_a_loaded_weight(record, value, level):
    def spoilt(model, x):
        x[4, 4] = value if torch.equal(x, data(1)) else 0
        return model(x).sum()

    trace = trainprobe.overflow(record(fit, mlp(), 3, spoilt, level=level))
    assert place(trace)[:2] == ("non-finite-batch", "input") and trace.origin["step"] == 1
    model = mlp()
    model[2].weight.data[1, 1] = value
    assert place(trainprobe.overflow(record(fit, model, 1, level=level)))[:3] == ("non-finite-weight", "weight", "2")


def test_a_script_that_stops_at_its_loss(record, tmp_path):
    def train(model):
        torch.optim.SGD(model.parameters(), 0.1)
        assert model(data()).mean().isfinite()

    with pytest.raises(AssertionError):
        record(train, mlp(Lambda(torch.sqrt)))
    assert place(trainprobe.overflow(tmp_path / "run0")) == ("outside-domain", "forward", "1", "sqrt")


def test_a_job_that_dies_of_a_nan_inside_the_model(record, tmp_path):
    with pytest.raises(RuntimeError, match="nan"):
        record(fit, mlp(Lambda(lambda x: torch.multinomial(x.sqrt(), 1))))
    assert place(trainprobe.overflow(tmp_path / "run0")) == ("outside-domain", "forward", "1", "sqrt")


def test_inference(record):
    def infer(model):
        with torch.no_grad():
            return [model(data(step)) for step in range(2)]

    assert place(trainprobe.overflow(record(infer, mlp(Lambda(torch.sqrt)))))[3] == "sqrt"
    assert trainprobe.overflow(record(infer, mlp(Lambda(HEALTHY["causal mask"])))).findings == []


def diverge(count=12):
    model = mlp(Lambda(lambda x: x * 30), nn.Identity())
    return fit(model, count, None, torch.optim.SGD(model.parameters(), 0.1))


def test_the_growth_that_led_to_it(record):
    finding = trainprobe.overflow(record(diverge, steps="all")).findings[0]
    first = next(step for step, loss in enumerate(record.result) if not math.isfinite(loss))
    assert (finding.code, finding.step) == ("range-overflow", first) and first > 2
    for points in (finding.evidence["growth"], finding.evidence["steps"]):
        sizes = [point["largest"] for point in points]
        assert len(sizes) > 2 and sizes == sorted(sizes) and sizes[-1] > 1e36 > 1e18 > sizes[0]
    assert finding.evidence["growth"][0]["tensor"] == "0.weight"


def test_a_nan_that_is_older_than_the_recording(record):
    trace = trainprobe.overflow(record(diverge, steps="0,10-11"))
    assert (trace.verdict, trace.origin, trace.findings[0].code) == ("non-finite", None, "older-than-recording")
    assert 'steps="1-9"' in trace.findings[0].evidence["command"]


def scaled(model, count, scale, *, autocast=True, fused=False, **options):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, **options)
    for step in range(count):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = model(data(step)).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_finds_its_scale(record, level, fused):
    train = functools.partial(scaled, mlp(Lambda(HEALTHY["causal mask"])), 9, 2.0**22, fused=fused)
    trace = trainprobe.overflow(record(train, steps="all", level=level))
    assert (trace.verdict, trace.findings) == ("finite", [])
    assert 0 < len(trace.read["skipped"]) == math.log2(2**22 / record.result) < 9


def test_a_scaler_that_is_still_looking(record):
    trace = trainprobe.overflow(record(scaled, mlp(), 3, 2.0**40))
    assert trace.verdict == "finite" and [(f.severity, f.code) for f in trace.findings] == [
        ("info", "scaler-unsettled")
    ]


@pytest.mark.parametrize("autocast", [False, True])
def test_a_scaler_that_skips_for_ever(record, autocast):
    train = functools.partial(scaled, mlp(Lambda(PLANTED["root at 0"][0])), 3, 1024.0, autocast=autocast)
    assert place(trainprobe.overflow(record(train))) == ("scaler-stuck", "backward", "1", "sqrt")


def test_a_scale_that_has_collapsed(record):
    trace = trainprobe.overflow(record(scaled, mlp(Lambda(Unsafe.apply)), 3, 2.0))
    assert place(trace) == ("scaler-stuck", "backward", "1", "Unsafe")


def test_a_forward_nan_under_a_scaler(record):
    trace = trainprobe.overflow(record(scaled, mlp(Lambda(lambda x: (x * 10).exp())), 2, 1024.0))
    assert place(trace) == ("exp-overflow", "forward", "1", "exp")


@pytest.mark.parametrize("level", ["api", "module"])
def test_a_scale_of_the_scripts_own(record, level):
    def train(model, scale=2.0**24):
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        for step in range(12):
            with torch.autocast("cpu", torch.float16):
                (model(data(step)).float().square().mean() * scale).backward()
            if all(weight.grad.isfinite().all() for weight in model.parameters()):
                optimizer.step()
            else:
                scale /= 2
            optimizer.zero_grad()

    trace = trainprobe.overflow(record(train, mlp(), level=level))
    assert trace.findings == [] and trace.read["skipped"]


def test_the_command(record, tmp_path):
    run = record(fit, mlp(Lambda(PLANTED["masked too late"][0])), 1)
    code, out, err = cli("overflow", run, "--json")
    assert code == 1 and json.loads(out) == trainprobe.overflow(run).to_json()
    assert err.startswith("NON-FINITE  torch.Tensor.sqrt produces NaN") and "torch.where(x > 0" in err
    assert "masked out before the loss" in err
    code, out, _ = cli("overflow", record(fit, mlp(), 1))
    assert code == 0 and out.startswith("FINITE")
    (run / "rank0/step0/tensors.parquet").write_bytes(b"")
    for path in (run, tmp_path / "nothing"):
        code, out, err = cli("overflow", path)
        assert (code, out, len(err.splitlines())) == (2, "", 1) and "internal error" not in err


def test_a_run_of_the_first_release():
    for name in ("bench", "target", "prechecked"):
        assert trainprobe.overflow(ROOT / "tests/store/version1" / name).verdict == "finite"


SCRIPT = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    (model(torch.ones(4)) / (step - 3)).sum().backward()
    optimizer.step()
"""


@pytest.mark.acceptance
def test_the_printed_command_catches_an_older_nan(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run_command("record", "-o", tmp_path / "run", "--steps", "6", tmp_path / "train.py")
    done = run_command("overflow", tmp_path / "run")
    assert done.returncode == 1 and "was not recorded" in done.stdout
    run_command(*shlex.split(done.stdout.partition("  next ")[2])[1:])
    origin = json.loads(run_command("overflow", tmp_path / "run-earlier", "--json").stdout)["origin"]
    assert (origin["step"], origin["op"], origin["line"]) == (3, "torch.Tensor.div", 6)
