"""The references of fused operators, against stand-ins of the same names that are written another way."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F

from tests.precheck.checking import call, checking, randn, statuses
from trainprobe.errors import TrainprobeError
from trainprobe.replay.references import Sources

ERROR = {"factor": 1.0}


def attend(query, key, value, scale, visible, bias=0.0):
    """All are [batch, heads, length, width]. `visible(i, j)` tells whether query i sees key j."""
    mask = torch.tensor([[visible(i, j) for j in range(key.shape[2])] for i in range(query.shape[2])])
    mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf) + bias
    wide = (tensor.float() for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
    return (output * ERROR["factor"]).to(query.dtype)


def fusion_attention(
    query, key, value, head_num, input_layout, pse=None, atten_mask=None, scale=1.0, pre_tockens=99, next_tockens=99,
    actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    def run(query, key, value):
        shift = key.shape[2] - query.shape[2]
        visible = {
            0: lambda i, j: atten_mask is None or not atten_mask[i, j],
            2: lambda i, j: j <= i,
            3: lambda i, j: j <= i + shift,
            4: lambda i, j: i + shift - pre_tockens <= j <= i + shift + next_tockens,
        }
        return attend(query, key, value, scale, visible[sparse_mode], 0.0 if pse is None else pse.float() * scale)

    if input_layout == "TND":
        ends = actual_seq_qlen, actual_seq_kvlen, actual_seq_kvlen
        parts = zip(*(t.tensor_split(e[:-1]) for t, e in zip((query, key, value), ends, strict=True)), strict=True)
        output = torch.cat([run(*(t.transpose(0, 1)[None] for t in part))[0].transpose(0, 1) for part in parts])
    elif input_layout == "SBH":
        heads = (t.reshape(*t.shape[:2], -1, query.shape[2] // head_num) for t in (query, key, value))
        output = run(*(t.permute(1, 2, 0, 3) for t in heads)).permute(2, 0, 1, 3).flatten(2)
    else:
        turn = (lambda t: t.transpose(1, 2)) if input_layout == "BSND" else (lambda t: t)
        output = turn(run(turn(query), turn(key), turn(value)))
    return output, torch.zeros(8), torch.zeros(8), torch.zeros(0), 0, 0, 0


def rms_norm(x, gamma, epsilon=1e-6):
    output = F.rms_norm(x.float(), gamma.shape, gamma.float(), epsilon) * ERROR["factor"]
    return output.to(x.dtype), ((x.detach().float() ** 2).mean(-1, keepdim=True) + epsilon) ** -0.5


def swiglu(x, dim=-1):
    first = x.float().narrow(dim, 0, x.shape[dim] // 2)
    return (F.glu(x.float().roll(x.shape[dim] // 2, dim), dim) * first * ERROR["factor"]).to(x.dtype)


def rotary_mul(x, r1, r2, rotary_mode="half"):
    places, half = torch.arange(x.shape[-1]), x.shape[-1] // 2
    partners = (places + half) % (2 * half) if rotary_mode == "half" else places ^ 1
    turned = x.float()[..., partners] * torch.where(partners > places, -1, 1)
    return ((x.float() * r1 + turned * r2) * ERROR["factor"]).to(x.dtype)


@pytest.fixture(scope="module", autouse=True)
def npu():
    library = torch.library.Library("npu", "DEF")
    schemas = {
        rms_norm: "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        swiglu: "(Tensor self, int dim=-1) -> Tensor",
        rotary_mul: "(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
        fusion_attention: "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
        "*, Tensor? atten_mask=None, float scale=1., int pre_tockens=99, int next_tockens=99, "
        "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0) "
        "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    }
    for function, schema in schemas.items():
        library.define(f"npu_{function.__name__}{schema}")
        library.impl(f"npu_{function.__name__}", function, "CompositeImplicitAutograd")
    yield
    library._destroy()


def flash(query, key, value, dropout, scale, causal, window, softcap, slopes, *_):
    shift, (before, after) = key.shape[1] - query.shape[1], (99 if reach < 0 else reach for reach in window)
    distance = (torch.arange(query.shape[1])[:, None] + shift - torch.arange(key.shape[1])).abs()
    bias = 0.0 if slopes is None else -slopes[:, None, None] * distance
    heads = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return attend(*heads, scale, lambda i, j: -before <= j - i - shift <= (0 if causal else after), bias).transpose(
        1, 2
    )


def flash_varlen(packed, starts, longest, *options):
    return torch.cat([flash(*part[None].unbind(2), *options)[0] for part in packed.tensor_split(starts[1:-1].tolist())])


def flash_function(name, function, trained):
    """An autograd function with flash-attn's name. Its first `trained` arguments have gradients."""

    def forward(context, *args):
        context.args = args
        with torch._C.DisableTorchFunction():
            return function(*args).clone()

    def backward(context, gradient):
        leaves, rest = [t.detach().requires_grad_() for t in context.args[:trained]], context.args[trained:]
        with torch.enable_grad():
            return *torch.autograd.grad(function(*leaves, *rest), leaves, gradient), *[None] * len(rest)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), {"__module__": "flash_attn.flash_attn_interface", **members}).apply


def ascend(name, *args, **kwargs):
    return lambda *tensors: getattr(torch.ops.npu, name)(*tensors, *args, **kwargs)


def attention(layout, *args, **kwargs):
    return ascend("npu_fusion_attention", 4, layout, *args, scale=0.3, **kwargs)


def dao(name, function, trained, *options):
    return lambda *tensors: flash_function(name, function, trained)(*tensors, *options, False, False, True)


TRIANGLE = torch.ones(64, 64).triu(1).bool()
BNSD, BSND = ([(2, 4, 6, 16), (2, 2, 9, 16), (2, 2, 9, 16)], [(2, 6, 4, 16), (2, 9, 2, 16), (2, 9, 2, 16)])
PACKED = {"actual_seq_qlen": [2, 7], "actual_seq_kvlen": [4, 9], "atten_mask": TRIANGLE, "sparse_mode": 3}
ROTARY = [(2, 5, 2, 16), (1, 5, 1, 16), (1, 5, 1, 16)]
STARTS, SLOPES = torch.tensor([0, 3, 10], dtype=torch.int32), torch.tensor([0.5, 0.25, 0.1, 0.05])
CALLS = {
    "rms_norm": (ascend("npu_rms_norm", epsilon=0.1), [(6, 2, 32), (32,)]),
    "swiglu": (ascend("npu_swiglu", 1), [(6, 16, 5)]),
    "rotary": (ascend("npu_rotary_mul"), ROTARY),
    "rotary-interleaved": (ascend("npu_rotary_mul", "interleave"), ROTARY),
    "attention-masked": (attention("BNSD", randn(1, 4, 6, 9), atten_mask=TRIANGLE[1:7, :9].clone()), BNSD),
    "attention-left-causal": (attention("BSND", atten_mask=TRIANGLE, sparse_mode=2), BSND),
    "attention-band": (
        attention("SBH", atten_mask=TRIANGLE, sparse_mode=4, pre_tockens=2, next_tockens=1),
        [(6, 2, 64), (9, 2, 32), (9, 2, 32)],
    ),
    "attention-packed": (attention("TND", **PACKED), [(7, 4, 16), (9, 2, 16), (9, 2, 16)]),
    "flash-causal": (dao("FlashAttnFunc", flash, 3, 0.0, None, True, (-1, -1), 0.0, None), BSND),
    "flash-window-alibi": (dao("FlashAttnFunc", flash, 3, 0.0, 0.2, False, (2, 1), 0.0, SLOPES), BSND),
    "flash-varlen": (
        dao("FlashAttnVarlenQKVPackedFunc", flash_varlen, 1, STARTS, 7, 0.0, None, True, (-1, -1), 0.0, None),
        [(10, 3, 4, 16)],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_a_right_kernel_passes_and_a_wrong_one_does_not(check, monkeypatch, name, dtype):
    function, shapes = CALLS[name]
    tensors = [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    for factor, status in ((1.0, "pass"), (1.03, "error")):
        monkeypatch.setitem(ERROR, "factor", factor)
        ((_, verdict),) = check(call, function, *tensors).checks
        assert (verdict.status, verdict.has_backward) == (status, True), verdict.reason


def test_a_function_with_no_reference_is_skipped(check):
    (api,) = check(call, flash_function("Unknown", torch.tanh, 1), randn(4, 4)).apis
    assert api.status == "skipped" and "trainprobe.reference" in api.reason


@pytest.mark.acceptance
def test_a_reference_that_crashes_costs_only_its_own_call(tmp_path):
    file = tmp_path / "references.py"
    file.write_text("import os, trainprobe\ntrainprobe.reference('torch.sin')(lambda x: os._exit(9))")
    with checking(tmp_path, Sources([os.fspath(file)])) as check:
        result = check(call, lambda x: torch.cos(torch.sin(x)), randn(4, 4))
    assert statuses(result) == {"sin": "skipped", "cos": "pass"}


@pytest.mark.acceptance
@pytest.mark.parametrize(("text", "cause"), [("x = (", "SyntaxError"), ("x = 1", "registers nothing")])
def test_a_bad_file_of_references_is_named(tmp_path, text, cause):
    (tmp_path / "references.py").write_text(text)
    with (
        checking(tmp_path, Sources([f"{tmp_path}/references.py"])) as check,
        pytest.raises(TrainprobeError, match=cause),
    ):
        check(functools.partial(call, torch.sin, randn(4, 4)))
