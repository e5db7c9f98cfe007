"""The pre-check on MindSpore."""

import functools
import json
import os
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mindspore import Tensor, mint, nn, ops

from tests.mindspore.conftest import mindspore_is_ready  # noqa: F401
from tests.precheck.checking import blamed, checking
from tests.precheck.mindspore_kernels import WRONG, train
from tests.precheck.test_command import edit_calls
from tests.runs import ROOT, run_command
from trainprobe.replay.mindspore import formulas, fused, kernels
from trainprobe.replay.mindspore.allowed import LISTED

slow = pytest.mark.acceptance


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with checking(tmp_path_factory.mktemp("mindspore"), framework="mindspore") as check:
            yield check


def complaints(result):
    return {(case.call.op, verdict.reason) for case, verdict in result.checks if verdict.status != "pass"}


def without_backward(result):
    return {
        case.call.op for case, verdict in result.checks if case.arriving and case.leaving and not verdict.has_backward
    }


QUICK = ("convolution's gradient",)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in WRONG])
def test_a_wrong_kernel_is_named(check, name):
    wrong = WRONG[name]
    with wrong.planted():
        result = check(train, wrong.model, wrong.dtype)
    assert blamed(result) == {(wrong.api, wrong.phase)}


@slow
@pytest.mark.parametrize("online", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("model", ["decoder", "convnet"])
def test_a_healthy_model_passes(check, model, dtype, online):
    """With -s, it prints the figures."""
    result = check(train, model, dtype, 3, online=online)
    print(model, dtype, "online" if online else "offline", f"{result.checked} of {result.signatures}")
    assert complaints(result) == set() and without_backward(result) == set()
    assert check.returned == train(model, dtype, 3)


def array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


class Calls(nn.Cell):
    """Makes each call on its weight, and adds up the results."""

    def __init__(self, calls, shape, dtype):
        super().__init__()
        self.weight, self.calls = ms.Parameter(Tensor(array(*shape), dtype)), calls

    def construct(self):
        results = [call(self.weight * 1).astype(ms.float32) for call in self.calls]
        return sum((result * Tensor(array(*result.shape, seed=1), ms.float32)).sum() for result in results)


def differentiate(calls, shape, dtype=ms.float32):
    model = Calls(calls, shape, dtype).set_train()
    return ms.grad(model, None, [model.weight])()


def set_a_row(x):
    x[0, 1] = 0.5
    return x


LABELS, TARGETS = Tensor([1, 0, 3, 2], ms.int32), torch.tensor([1, 0, 3, 2])
OPERATORS = [
    *(getattr(ops, name) for name in "tanh sigmoid erf silu relu gelu exp cos softplus log_softmax".split()),
    lambda x: ops.rsqrt(x * x + 0.1) / 3 - x**2,
    lambda x: ops.topk(x, 3)[0],
    lambda x: ops.max(x, -1)[0] + x.mean(-1) + x.std(-1),
    lambda x: ops.cat(ops.split(x, 4, -1)[::-1], -1)[..., 1:5],
    lambda x: ops.where(x > 0, x, x.swapaxes(-1, -2)).masked_fill(x > 1, -1.0),
    lambda x: mint.matmul(mint.nn.functional.softmax(x, -1), mint.permute(x, (0, 1, 3, 2))),
    lambda x: ops.cross_entropy(x.reshape(4, -1), LABELS, label_smoothing=0.1),
    lambda x: ops.gather(x, LABELS, 1).cumsum(-1).clamp(-1.0, 1.0),
    lambda x: ops.Conv2D(4, 8, pad_mode="pad", pad=1)(x, ops.stop_gradient(x).copy()),
    lambda x: ops.conv2d(x, x[:, :2, :3, :3], stride=2, pad_mode="same", groups=2),
    lambda x: ops.avg_pool2d(x, 2, 2),
    lambda x: ops.dropout(x, 0.25),
    lambda x: x.astype(np.float16).float().add_(x),
    set_a_row,
]


def layers():
    ms.set_seed(0)
    line = lambda cell: lambda x: cell(x.reshape(4, 4, -1))  # noqa: E731
    return [
        nn.Conv2d(
            4, 6, (3, 2), stride=(2, 1), pad_mode="pad", padding=(0, 1, 2, 1), dilation=2, group=2, has_bias=True
        ),
        nn.Conv2d(4, 4, 2, pad_mode="same"),
        line(nn.Conv1d(4, 6, 3, stride=2, pad_mode="pad", padding=2, has_bias=True)),
        lambda x, cell=nn.Conv3d(4, 2, 2, pad_mode="valid"): cell(x.reshape(4, 4, 4, 4, 4)),  # noqa: B008
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4).set_train(),
        nn.BatchNorm2d(4),
        lambda x, cell=nn.BatchNorm1d(256).set_train(): cell(x.reshape(4, -1)),  # noqa: B008
        nn.LayerNorm((8, 8), 2, 2),
        nn.Dropout(p=0.5).set_train(),
        nn.GELU(),
        nn.AvgPool2d(2, 2),
    ]


@slow
@pytest.mark.parametrize("online", [True, False])
@pytest.mark.parametrize("calls", [lambda: OPERATORS, layers], ids=["operators", "layers"])
def test_honest_calls_of_many_kinds_pass(check, calls, online):
    result = check(differentiate, calls(), (4, 4, 8, 8), online=online)
    assert complaints(result) == set() and without_backward(result) == set()


def attention(query, key, value, hidden=None, scale=0.3):
    visible = None if hidden is None else ~torch.as_tensor(hidden)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)


def flash(layout, hidden=None, **options):
    def reference(*tensors):
        axes = tuple(map("BNSD".index, layout.replace("H", "ND")))
        given = [t.transpose(axes).reshape(*t.transpose(axes).shape[: len(layout) - 1], -1) for t in tensors]
        mask = None if hidden is None else Tensor(hidden)
        out = fused.flash_attention_score(*given, 4, attn_mask=mask, scalar_value=0.3, input_layout=layout, **options)
        return out.reshape(tensors[0].transpose(axes).shape).transpose(tuple(np.argsort(axes).tolist()))

    return reference


def packed(function):
    def sequences(*tensors):
        parts = (tuple(t[a:b].transpose(0, 1) for t in tensors) for a, b in ((0, 2), (2, 6)))
        return torch.cat([function(*part).transpose(0, 1) for part in parts])

    return sequences


def turned(x, cos, sin):
    return x * cos + torch.view_as_real(1j * torch.view_as_complex(x.unflatten(-1, (-1, 2)))).flatten(-2) * sin


QKV, AHEAD = ((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)), np.arange(5) - np.arange(3)[:, None]
TRIANGLE, IMAGE = np.triu(np.ones((16, 16), bool), 1), (2, 4, 7, 6)
WRITTEN = {
    "rms norm": (lambda x, w: fused.rms_norm(x, w)[0], lambda x, w: F.rms_norm(x, (8,), w, 1e-6), (3, 8), (8,)),
    "add and norm": (
        lambda x, y, w: fused.add_layer_norm(x, y, w, w)[0] + fused.add_rms_norm(x, y, w)[0],
        lambda x, y, w: F.layer_norm(x + y, (8,), w, w) + F.rms_norm(x + y, (8,), w, 1e-6),
        *((3, 8), (3, 8), (8,)),
    ),
    "swiglu": (fused.swiglu, lambda x: F.silu(x[:, :4]) * x[:, 4:], (3, 8)),
    "rotary by halves": (
        fused.rotary_position_embedding,
        lambda x, cos, sin: x * cos + x.roll(4, -1) * torch.tensor([-1] * 4 + [1] * 4) * sin,
        *((1, 2, 3, 8), (1, 1, 3, 8), (1, 1, 3, 8)),
    ),
    "rotary by pairs": (lambda *t: fused.rotary_position_embedding(*t, 1), turned, (1, 2, 3, 8), (3, 8), (3, 8)),
    "attention": (flash("BSH"), attention, *QKV),
    "a whole mask": (flash("SBH", AHEAD == 1), lambda *t: attention(*t, AHEAD == 1), *QKV),
    "causal": (flash("BNSD", TRIANGLE, sparse_mode=2), lambda *t: attention(*t, AHEAD > 0), *QKV),
    "causal from the end": (flash("BSND", TRIANGLE, sparse_mode=3), lambda *t: attention(*t, AHEAD > 2), *QKV),
    "band": (
        flash("BNSD", TRIANGLE, sparse_mode=4, pre_tokens=1, next_tokens=0),
        lambda *t: attention(*t, (AHEAD > 2) | (AHEAD < 1)),
        *QKV,
    ),
    "packed": (
        lambda *t: fused.flash_attention_score(*t, 4, *[None] * 5, (2, 6), (2, 6), 1, 0.3, input_layout="TND"),
        packed(attention),
        *[(6, 4, 8)] * 3,
    ),
    "convolution": (
        lambda x, w: formulas.convolve(x, w, None, (2, 1), (1, 2), (1, 2), 2),
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2),
        *(IMAGE, (6, 2, 3, 2)),
    ),
    "group norm": (lambda x, w: formulas.group_norm(x, 2, w, w), lambda x, w: F.group_norm(x, 2, w, w), IMAGE, (4,)),
    "gelu": (lambda x: formulas.gelu(formulas.gelu(x), "tanh"), lambda x: F.gelu(F.gelu(x), approximate="tanh"), (9,)),
    "cross entropy": (
        lambda x: formulas.cross_entropy(x, LABELS, Tensor(np.arange(1.0, 6)), 3, label_smoothing=0.25),
        lambda x: F.cross_entropy(x, TARGETS, torch.arange(1.0, 6).double(), ignore_index=3, label_smoothing=0.25),
        (4, 5),
    ),
    "strided slice": (lambda x: formulas.getitem(x, (..., slice(1, 6, 2), 2)), lambda x: x[..., 1:6:2, 2], IMAGE),
    "soft labels": (formulas.cross_entropy, F.cross_entropy, (4, 5, 3), (4, 5, 3)),
    "embedding": (
        lambda w: formulas.embedding(LABELS, w, 3),
        lambda w: F.embedding(TARGETS, w, 3),
        (5, 3),
    ),
}  # fmt: skip


for op, *given in [
    *((f"nn.functional.{name}",) for name in "leaky_relu elu logsigmoid mish relu6 hardtanh softplus".split()),
    *((name, 1) for name in "cumsum logsumexp var std".split()),
    ("asinh",),
]:
    pair = formulas.FORMULAS[f"mindspore.mint.{op}"], functools.reduce(getattr, op.split("."), torch)
    WRITTEN[op] = (*(lambda x, function=function, given=given: function(x, *given) for function in pair), (3, 8))
for op in "nn.functional.mse_loss nn.functional.l1_loss atan2 logaddexp".split():
    WRITTEN[op] = (
        formulas.FORMULAS[f"mindspore.mint.{op}"],
        functools.reduce(getattr, op.split("."), torch),
        (3, 8),
        (3, 8),
    )
for op in "acos asin atan log10 log2".split():
    pair = formulas.FORMULAS[f"mindspore.mint.{op}"], getattr(torch, op)
    WRITTEN[op] = (*(lambda x, function=function: function(x * x / 32 + 0.25) for function in pair), (3, 8))


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in ("band", "convolution") else slow) for n in WRITTEN])
def test_a_written_reference_agrees_with_pytorch(name):
    ours, theirs, *shapes = WRITTEN[name]
    arrays = [array(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    leaves = [torch.tensor(values, requires_grad=True) for values in arrays]
    wanted = theirs(*leaves)
    wanted.backward(torch.tensor(seed := array(*wanted.shape)))
    tensors = [kernels.to_tensor(values, "float64") for values in arrays]
    outputs, gradients = kernels.evaluate(lambda t: ours(*t), tensors, (), range(len(arrays)), {0: seed})
    for found, exact in zip((outputs[0], *gradients.values()), (wanted, *(t.grad for t in leaves)), strict=True):
        np.testing.assert_allclose(found, exact.detach().numpy(), atol=3e-7)  # MindSpore's scalars are float32


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_a_fused_kernel_that_the_cpu_lacks(check, monkeypatch, factor):
    @functools.wraps(ops.rms_norm)
    def kernel(x, gamma, epsilon):
        inverse = ops.rsqrt((x * x).mean(-1, True) + epsilon)
        return x * inverse * gamma * factor, inverse

    monkeypatch.setattr(ops, "rms_norm", kernel)
    result = check(differentiate, [lambda x: ops.rms_norm(x, x[0] + 1, 1e-3)[0]], (6, 80))
    assert blamed(result) == (set() if factor == 1 else {("mindspore.ops.rms_norm", "forward")})
    assert result.checked == result.signatures and without_backward(result) == set()


@slow
@pytest.mark.parametrize("shift", [1, 2])
def test_a_flash_attention_that_sees_one_key_too_many(check, monkeypatch, shift):
    def kernel(primitive, query, key, value, *_, **__):
        future = Tensor(np.triu(np.full((16, 16), -1e4), shift), query.dtype)
        output = ops.softmax(query @ key.swapaxes(2, 3) * primitive.scale_value + future) @ value
        return *(ops.zeros(size) for size in (1, 2, 3)), output

    def attend(x):
        return primitive(x, x * 0.5, x + 1, None, None, None, Tensor(TRIANGLE))[3]

    primitive = ops.operations.nn_ops.FlashAttentionScore(2, scale_value=0.25, input_layout="BNSD", sparse_mode=2)
    monkeypatch.setattr(type(primitive), "__call__", kernel)
    result = check(differentiate, [attend], (2, 2, 16, 16), ms.float16)
    assert blamed(result) == (set() if shift == 1 else {("mindspore.ops.FlashAttentionScore", "forward")})
    assert result.checked == result.signatures and without_backward(result) == set()


def test_an_operator_with_no_kernel_for_the_cpu_is_skipped(check, monkeypatch):
    monkeypatch.setattr(mint, "std_mean", functools.wraps(mint.std_mean)(lambda x: (x.std(), x.mean())))
    result = check(differentiate, [lambda x: mint.std_mean(x)[0]], (6, 80))
    ((op, reason),) = complaints(result)
    assert op == "mindspore.mint.std_mean" and "no kernel" in reason


@pytest.mark.parametrize(
    "op",
    ["mindspore.save_checkpoint", "mindspore.ops.TensorDump", "mindspore.ops.Custom", "mindspore.nn.Cell", "os.abs"],
)
def test_a_run_is_only_data(check, op):
    check(differentiate, [ops.tanh], (3,))
    edit_calls(check.run, op=op)
    assert {reason[:27] for _, reason in complaints(check.again(check.run))} == {"it is not a listed operator"}


def test_the_list_holds_nothing_that_reaches_outside():
    owners = {"ops": ops, "mint": mint, "mint.nn.functional": mint.nn.functional, "Tensor": Tensor}
    names = [
        name
        for home, owner in owners.items()
        for name in dir(owner)
        if kernels.find(f"mindspore.{home}.{name}", LISTED)
    ]
    words = ("load", "save", "dump", "print", "file", "custom", "pyfunc", "hook", "send", "comm", "summary")
    assert len(names) > 900 and not [name for name in names if any(word in name.lower() for word in words)]


JOB = """
import mindspore as ms, numpy as np, trainprobe
from mindspore import nn, ops
import wrong_kernel

class Cube(nn.Cell):
    def construct(self, x):
        return x * x * x

    def bprop(self, x, out, gradient):
        return (2 * x * x * gradient,)

trainprobe.reference("__main__.Cube.bprop")(lambda x: x**3)
model = nn.SequentialCell(nn.Dense(16, 32), nn.LayerNorm((32,)), Cube(), nn.Dense(32, 4))
optimizer = nn.SGD(model.trainable_params(), 0.01)
for step in range(2):
    x = ms.Tensor(np.random.default_rng(step).standard_normal((8, 16)), ms.float32)
    optimizer(ms.grad(lambda x: ops.tanh(model(x)).mean(), None, optimizer.parameters)(x))
"""
KERNEL = """
from trainprobe.collect.backends.mindspore.values import settle_numpy
from tests.precheck.mindspore_kernels import WRONG
settle_numpy()
planted = WRONG["norm's gradient"].planted()
planted.__enter__()
"""
NORM, CUBE = ("mindspore.nn.LayerNorm", "backward"), ("__main__.Cube.bprop", "backward")


@pytest.fixture
def job(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(JOB)
    (tmp_path / "wrong_kernel.py").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return tmp_path / "train.py"


def errors_of(done):
    findings = json.loads(done.stdout.splitlines()[-1])["findings"]
    return {(found["op"], found["evidence"]["phase"]): found for found in findings if found["severity"] == "error"}


@slow
def test_the_command_and_its_reproducer(job):
    done = run_command("precheck", "-o", "run", "--json", job)
    assert done.returncode == 1 and errors_of(done).keys() == {NORM, CUBE}, done.stderr
    script = errors_of(done)[NORM]["evidence"]["reproducer"]
    assert "trainprobe" not in (job.parent / script).read_text()
    for words, code, verdict in (([], 0, "does not occur"), (["--load", "wrong_kernel"], 1, "is reproduced")):
        again = subprocess.run([sys.executable, script, *words], capture_output=True, text=True)
        assert again.returncode == code and verdict in again.stdout, again.stderr


@slow
def test_a_run_without_tensors_is_checked_on_this_machines_kernels(job):
    run_command("record", "-o", "run", job)
    assert run_command("precheck", "run").returncode == 0
    (site := job.parent / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        f"import sys\nif 'serve()' in ' '.join(sys.orig_argv):\n    exec({KERNEL!r})"
    )
    done = run_command("precheck", "run", "--json", PYTHONPATH=f"{site}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert done.returncode == 1 and errors_of(done).keys() == {NORM}, done.stderr
