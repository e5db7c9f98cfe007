"""`compare --exact`, and what a plain comparison says about bits."""

import json
import shutil

import pytest
import torch

import trainprobe
from tests.accuracy import flipping
from tests.runs import ROOT, Lambda, cli, codes, edit_json, fit, mlp, place
from trainprobe.analysis.compare.nondeterminism import is_nondeterministic
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints


def recorded(run, make, count=2, **options):
    with trainprobe.record(run, **options):
        fit(make(), count)
    return run


def nudged(x):
    """One element is the next float."""
    x = x.clone()
    x.data[3, 5] = torch.nextafter(x.data[3, 5], torch.tensor(9.0))
    return x


class Kernel(torch.autograd.Function):
    change = staticmethod(torch.clone)

    @staticmethod
    def forward(context, x):
        with torch._C.DisableTorchFunction():
            return Kernel.change(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


def with_kernel():
    return mlp(Lambda(Kernel.apply))


@pytest.mark.sampled(7)
@pytest.mark.parametrize("dtype", flipping.DTYPES)
def test_a_flipped_bit_is_placed(tmp_path, dtype):
    assert not flipping.misses(tmp_path, dtype, 3)


@pytest.mark.acceptance
@pytest.mark.parametrize("dtype", flipping.DTYPES)
def test_a_hundred_flipped_bits_are_placed(tmp_path, dtype):
    assert not flipping.misses(tmp_path, dtype, 100, seed=1)


@pytest.mark.parametrize("size", [1, 64, 3000, 70_000])
@pytest.mark.parametrize("dtype", [name for name in flipping.DTYPES if "float" in name])
def test_the_sign_of_zero_and_the_payload_of_nan_count(dtype, size):
    table, dtype = Fingerprints(), getattr(torch, dtype)
    tensors = [torch.full((size,), value).to(dtype) for value in (0.0, 0.0, 0.0, torch.nan, torch.nan)]
    tensors[2].view(torch.uint8)[-1] ^= 0x80
    tensors[4].view(torch.uint8)[0] ^= 0x80 if dtype == torch.float8_e4m3fn else 1
    first, again, *others = table.collect([table.add(tensor) for tensor in tensors]).bits
    assert first == again != 0 and len({first, *others}) == 4


@pytest.mark.parametrize("level", ["api", "module"])
def test_a_rerun_is_identical_and_one_bit_is_not(tmp_path, monkeypatch, level):
    bench, rerun = (recorded(tmp_path / name, with_kernel, level=level) for name in ("bench", "rerun"))
    code, screen, _ = cli("compare", bench, rerun, "--exact")
    assert code == 0 and "bit-identical" in screen
    assert "identical" in cli("compare", bench, rerun)[1]
    monkeypatch.setattr(Kernel, "change", nudged)
    target = recorded(tmp_path / "target", with_kernel, level=level)
    code, text, screen = cli("compare", bench, target, "--exact", "--json", "-o", tmp_path / "report")
    result = json.loads(text)
    assert code == 1 and (result["origin"]["module"], result["origin"]["step"]) == ("1", 0)
    assert {"equal_inputs": True, "nondeterministic": False}.items() <= result["findings"][0]["evidence"].items()
    plain = trainprobe.compare(bench, target)
    assert plain.verdict == "match" and ("bits-differ", "info") in [(f.code, f.severity) for f in plain.findings]
    assert "differ from step 0 on" in cli("compare", bench, target)[1]


def test_rewritten_code_counts_only_if_it_changes_bits(tmp_path):
    def run(name, function):
        return recorded(tmp_path / name, lambda: mlp(Lambda(function)))

    bench = run("bench", lambda x: x.tanh() * 2 * 3)
    assert (
        trainprobe.compare(bench, run("same", lambda x: (x.tanh() * 4 * 3 / 2).clone()), exact=True).verdict == "match"
    )
    result = trainprobe.compare(bench, run("other", lambda x: (x.tanh() + 1 - 1) * 2 * 3), exact=True)
    assert place(result, "module", "phase") == ("1", "forward") and "add" in result.origin["op"]
    assert result.findings[0].evidence["equal_inputs"] is False


def test_a_weight_or_a_later_loss_that_differs(tmp_path):
    def with_other_weight():
        model = mlp()
        model[2].weight.data = nudged(model[2].weight.data)
        return model

    bench = recorded(tmp_path / "bench", with_kernel, 6)
    result = trainprobe.compare(recorded(tmp_path / "a", mlp), recorded(tmp_path / "b", with_other_weight), exact=True)
    assert place(result, "phase", "module") == ("weight", "2")
    passes = iter(range(6))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "change", lambda x: x * (1.0001 if next(passes) == 4 else 1))
        late = recorded(tmp_path / "late", with_kernel, 6)
    assert trainprobe.compare(bench, late).verdict == "match"
    result = trainprobe.compare(bench, late, exact=True)
    assert (result.verdict, result.findings[0].code, result.findings[0].step) == ("inconclusive", "losses-diverge", 4)


def test_runs_without_digests_never_match(tmp_path):
    old = ROOT / "tests/store/version1/bench"
    result = trainprobe.compare(old, shutil.copytree(old, tmp_path / "copy"), exact=True)
    assert result.verdict == "inconclusive" and "earlier trainprobe" in result.findings[0].message
    bench, target = (recorded(tmp_path / name, mlp) for name in "ab")
    edit_json(target / "rank0/step1/step.json", has_digests=False)
    assert codes(trainprobe.compare(bench, target, exact=True)) == ["bits-unknown"]


def test_what_cannot_be_compared_exactly(tmp_path):
    run = recorded(tmp_path / "run", mlp)
    monitored = ROOT / "tests/store/version1/monitored"
    for words in ([run], [monitored, monitored], [run, run, "--tolerance", "1e-3"]):
        code, _, error = cli("compare", *words, "--exact")
        assert code == 2 and error.count("\n") == 1 and "--exact" in error


@pytest.mark.parametrize(
    ("op", "phase", "on_host", "on_device"),
    [
        ("torch.Tensor.index_add_", "forward", False, True),
        ("torch.Tensor.scatter_add_", "forward", False, True),
        ("torch.Tensor.index_put_", "forward", True, True),
        ("torch.Tensor.__getitem__", "backward", True, False),
        ("torch.gather", "forward", False, False),
        ("torch.gather", "backward", False, True),
        ("torch.conv2d", "backward", False, True),
        ("torch.nn.functional.scaled_dot_product_attention", "backward", False, True),
        ("torch.nn.functional.linear", "backward", False, False),
    ],
)
def test_known_nondeterministic_kernels(op, phase, on_host, on_device):
    assert [is_nondeterministic(op, phase, device) for device in ("cpu", "cuda")] == [on_host, on_device]
