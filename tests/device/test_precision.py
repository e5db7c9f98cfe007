"""Matrix products in less than float32, and tensors in FP8 with their scales."""

import sys
import types

import pytest
import torch
from torch.utils._pytree import tree_map_only

import trainprobe
from tests.device.kernels import assert_outcome, compared, model_with, recorded, train, unseen
from tests.runs import calls, tensors
from tests.simulated import on_device
from trainprobe import devices

OLD_CHIP, NEW_CHIP = 104, 223


@pytest.mark.parametrize(
    ("chip", "mode", "allows_hf32", "cube_math_type", "expected"),
    [
        (NEW_CHIP, None, False, None, None),
        (NEW_CHIP, None, True, None, "tf32"),
        (NEW_CHIP, None, True, 0, None),
        (NEW_CHIP, None, False, 1, "tf32"),
        (NEW_CHIP, None, False, 2, "float16"),
        (NEW_CHIP, None, False, 3, "tf32"),
        (NEW_CHIP, None, True, 4, None),
        (NEW_CHIP, b"allow_fp32_to_fp16", False, None, "float16"),
        (OLD_CHIP, None, False, None, "float16"),
        (OLD_CHIP, None, True, None, "float16"),
        (OLD_CHIP, None, False, 1, "float16"),
        (OLD_CHIP, b"must_keep_origin_dtype", False, None, None),
    ],
)
def test_ascends_settings(monkeypatch, chip, mode, allows_hf32, cube_math_type, expected):
    space = types.SimpleNamespace
    library = space(_npu_get_soc_version=lambda: chip, _npu_getOption={"ACL_PRECISION_MODE": mode}.get)
    monkeypatch.setitem(sys.modules, "torch_npu", space(_C=library))
    framework = space(npu=space(matmul=space(allow_hf32=allows_hf32, cube_math_type=cube_math_type)))
    assert devices.by_type("npu").reduced_precision(framework, "matmul") == expected


@pytest.mark.parametrize(("value", "expected"), [("0", [None, None]), ("1", ["tf32", "tf32"]), ("", [None, "tf32"])])
def test_nvidias_override(monkeypatch, value, expected):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert [devices.by_type("cuda").reduced_precision(torch, family) for family in ("matmul", "conv")] == expected


@on_device
@pytest.mark.parametrize("cube_math_type", [2, 3])
def test_a_chosen_cube_math_type_explains_its_rounding(tmp_path, cube_math_type):
    from torch_npu import simulation

    def rounding(function):
        def run():
            torch.npu.matmul.cube_math_type = cube_math_type
            with simulation.configured(silent_hf32=True):
                train(model_with(function))

        return run

    def product(factor):
        return lambda module, x: (x @ module.weight).tanh() + factor(x)

    bench = lambda: train(model_with(product(torch.sin), "cpu"))  # noqa: E731
    assert_outcome(compared(tmp_path, bench, rounding(product(torch.sin))), "match")
    assert_outcome(compared(tmp_path, bench, rounding(product(torch.tanh))), ("middle", "forward"))


@on_device
def test_a_tensor_in_tiles_is_read_in_the_plain_format(tmp_path):
    import torch_npu

    model = model_with()
    torch_npu.get_npu_format = lambda tensor: 29 if tensor.data_ptr() == model.middle.weight.data_ptr() else 2
    torch_npu.npu_format_cast = lambda tensor, plain: torch.full_like(tensor, plain)
    run = recorded(tmp_path, lambda: train(model))
    assert next(row["absmax"] for row in tensors(run) if row["name"] == "middle.weight") == 2


class Opaque(torch.Tensor):
    """FP8 data with a scale, as in TransformerEngine and torchao."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=torch.float32, device=data.device)
        self._data, self._scale = data, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0]._data, args[0]._scale)
        return func(*tree_map_only(cls, lambda own: own._data.float() * own._scale, args), **kwargs or {})


class Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor._data.float() * tensor._scale


class Float8(Opaque):
    def to_original_precision(self):
        return Decode.apply(self)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        with unseen():
            scale = x.abs().max() / 448
            return kind[0]((x / scale).to(torch.float8_e4m3fn), scale * kind[1]())

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def in_fp8(cls, factor=1.0):
    def function(module, x):
        return torch.mm(Quantise.apply(x, (cls, lambda: 1)), Quantise.apply(module.weight, (cls, lambda: factor)))

    return lambda: train(model_with(function))


@on_device
def test_fp8_tensors_are_read_with_their_scales(tmp_path):
    healthy = compared(tmp_path, in_fp8(Float8), in_fp8(Float8))
    assert_outcome(healthy, "match")
    assert not [call for call in calls(healthy.runs[0].folder.path) if "Decode" in call["op"]]
    faulty = compared(tmp_path, in_fp8(Float8), in_fp8(Float8, 1.1))
    assert_outcome(faulty, ("middle", "forward"))
    assert faulty.origin["op"].endswith("Quantise")


@on_device
def test_an_fp8_weight_with_another_scale_is_found(tmp_path):
    def with_scale(scale):
        model = model_with(lambda module, x: x @ module.weight + x @ module.frozen)
        data = (model.middle.weight.detach() * 100).to(torch.float8_e4m3fn)
        model.middle.frozen = torch.nn.Parameter(Float8(data, torch.full((1,), scale, device="npu")), False)
        return lambda: train(model)

    assert_outcome(compared(tmp_path, with_scale(0.01), with_scale(0.01)), "match")
    assert_outcome(compared(tmp_path, with_scale(0.01), with_scale(0.011)), ("middle", "weight"))


@on_device
def test_a_wrapper_that_cannot_be_read_forbids_a_match(tmp_path):
    assert_outcome(compared(tmp_path, in_fp8(Opaque), in_fp8(Opaque)), ("inconclusive", "tensors-unreadable"))


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, how):
        ctx.save_for_backward(x, weight)
        with unseen() if how["is_hidden"] else torch.no_grad():
            scales = [tensor.abs().max() / 448 for tensor in (x, weight)]
            first, second = (
                (tensor / scale).to(torch.float8_e4m3fn) for tensor, scale in zip((x, weight), scales, strict=True)
            )
            second = second.t().contiguous().t()
            return torch._scaled_mm(first, second, scales[0], how["change"](scales[1]), out_dtype=torch.float32)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient, None


def scaled_products(change=torch.clone, *, is_hidden=False):
    how = {"change": change, "is_hidden": is_hidden}
    return lambda: train(model_with(lambda module, x: ScaledProduct.apply(x, module.weight, how)))


@on_device
def test_scaled_mm(tmp_path):
    assert_outcome(compared(tmp_path, scaled_products(), scaled_products()), "match")
    assert_outcome(compared(tmp_path, scaled_products(), scaled_products(torch.sqrt)), ("middle", "forward"))


@on_device
def test_fp8_inside_transformer_engines_kernels_forbids_a_match(tmp_path):
    state = types.SimpleNamespace(is_fp8_enabled=lambda: True)
    sys.modules["transformer_engine.pytorch.quantization"] = types.SimpleNamespace(FP8GlobalStateManager=state)
    hidden = scaled_products(is_hidden=True)
    assert_outcome(compared(tmp_path, hidden, hidden, poison=1), "match")
    assert_outcome(compared(tmp_path, hidden, hidden), ("inconclusive", "bound-too-wide"))


class Applied(torch.nn.Module):
    """A layer between two linear ones, on a batch of sequences."""

    def __init__(self, layer, apply):
        super().__init__()
        self.first, self.layer, self.last, self.call = torch.nn.Linear(8, 32), layer, torch.nn.Linear(32, 4), apply

    def forward(self, x):
        return self.last(self.call(self.layer, self.first(x)))


def as_cudnn(layer, x):
    """Its recurrences follow the setting of its convolutions."""
    from torch_npu import simulation

    with simulation.configured(silent_hf32=True):
        return layer(x)[0]


HIDDEN_PRODUCTS = {
    "recurrence": (lambda: torch.nn.RNN(32, 32, batch_first=True), as_cudnn),
    "cell": (lambda: torch.nn.RNNCell(32, 32), lambda layer, x: layer(x[0], x[1])),
    "attention": (lambda: torch.nn.MultiheadAttention(32, 4), lambda layer, x: layer(x, x, x)[0]),
    "bilinear": (lambda: torch.nn.Bilinear(32, 32, 32), lambda layer, x: layer(x, x)),
    "distances": (lambda: torch.nn.Linear(32, 32), lambda layer, x: torch.cdist(x[0], layer.weight)),
    "convolution": (lambda: torch.nn.Conv1d(30, 30, 3), lambda layer, x: torch.conv1d(x, layer.weight, padding=1)),
}


@on_device
@pytest.mark.parametrize("level", ["api", "module"])
@pytest.mark.parametrize("name", HIDDEN_PRODUCTS)
def test_products_inside_a_call_may_round_to_hf32(tmp_path, name, level):
    torch.npu.matmul.allow_hf32 = name not in ("convolution", "recurrence")
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        model = Applied(HIDDEN_PRODUCTS[name][0](), HIDDEN_PRODUCTS[name][1]).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with trainprobe.record(tmp_path / device, level=level):
            for _ in range(2):
                model(torch.randn(4, 30, 8).to(device)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    comparison = trainprobe.compare(tmp_path / "cpu", tmp_path / "npu")
    assert comparison.verdict == "match", comparison.findings
