"""Settings of modules, whose effect may lie below the rounding noise."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.runs import Lambda, codes, fit, mlp, place
from tests.suite import fused


class PlainNorm(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(32)), epsilon

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()).to(x.dtype)


class FusedNorm(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.weight, self._hidden = nn.Parameter(torch.ones(32)), epsilon

    def forward(self, x):
        with fused.rewritten([], hidden=True):
            return fused.Norm.apply(x, self.weight, None, self._hidden, False, 0)


class Attention(nn.Module):
    def __init__(self, attend, **settings):
        super().__init__()
        self.attend = attend
        vars(self).update(settings)

    def forward(self, x):
        return self.attend(self, x[None])[0]


def _fused_attention(scale=None, rate=0.0):
    return Attention(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=rate, scale=scale))


def _eager_attention(divisor, rate=0.0):
    return Attention(lambda _, x: F.dropout((x @ x.mT / divisor).softmax(-1), rate) @ x)


def _with_attribute(name, value, apply):
    return Attention(lambda self, x: apply(x @ x.mT, getattr(self, name)).softmax(-1) @ x, **{name: value})


ROOT = 32**0.5
# The benchmark's module, an equal one that is written differently, and one with another setting.
MODULES = {
    "fused-norm": (lambda: PlainNorm(1e-6), lambda: FusedNorm(1e-6), lambda: FusedNorm(1e-5)),
    "built-in-norm": (lambda: PlainNorm(1e-6), lambda: nn.RMSNorm(32, 1e-6), lambda: nn.RMSNorm(32, 1e-8)),
    "scale-as-a-constant": (_fused_attention, lambda: _eager_attention(ROOT), lambda: _eager_attention(5.6)),
    "scale-as-a-divisor": (
        lambda: _with_attribute("scale", 1 / ROOT, torch.mul),
        lambda: _with_attribute("scale", ROOT, torch.div),
        lambda: _with_attribute("scale", 5.65, torch.div),
    ),
    "dropout-module": (lambda: nn.Dropout(0.1), lambda: Lambda(lambda x: F.dropout(x, 0.1)), lambda: nn.Dropout(0.2)),
    "dropout-function": (lambda: nn.Dropout(0.1), lambda: nn.Sequential(nn.Dropout(0.1)), nn.Identity),
    "attention-dropout": (
        lambda: _fused_attention(rate=0.1),
        lambda: _eager_attention(ROOT, 0.1),
        lambda: _eager_attention(ROOT),
    ),
}


def _train(module):
    fit(mlp(module).bfloat16(), 1, lambda model, x: model(x.bfloat16()).float().square().mean())


@pytest.mark.parametrize("name", MODULES)
def test_another_setting_is_named_and_another_spelling_is_not(name, record):
    bench, equal, other = (record(_train, build(), dropout=False) for build in MODULES[name])
    assert trainprobe.compare(bench, equal).verdict == "match", trainprobe.compare(bench, equal).findings
    comparison = trainprobe.compare(bench, other)
    assert (place(comparison, "phase", "module"), codes(comparison, "error")) == (("forward", "1"), ["setting-differs"])


def test_eval_mode_is_a_fault_though_dropout_is_off(record):
    runs = (record(fit, mlp(nn.Dropout(0.1)).train(mode), dropout=False) for mode in (True, False))
    assert codes(trainprobe.compare(*runs), "error") == ["mode-differs"]


def test_an_unused_rate_and_a_clock_are_no_settings(record):
    def job(rate, started):
        model = mlp(nn.Dropout(rate).eval())
        model.started = started
        fit(model)

    assert trainprobe.compare(record(job, 0.1, 5.0, dropout=False), record(job, 0.2, 9.0, dropout=False)).findings == []


def test_a_setting_inside_compiled_code(record):
    def job(epsilon):
        fit(torch.compile(mlp(nn.LayerNorm(32, epsilon)), backend="eager"), 1)

    comparison = trainprobe.compare(*(record(job, epsilon, level="module") for epsilon in (1e-12, 1e-11)))
    assert (place(comparison, "module"), codes(comparison, "error")) == (("1",), ["setting-differs"])
