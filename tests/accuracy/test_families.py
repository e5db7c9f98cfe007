"""Adding an operator family takes one file, and its name in one list."""

import pathlib
import sys

import pytest
import torch

import trainprobe
from tests.runs import Lambda, fit, mlp, place
from trainprobe.analysis.compare.error_model import families

NEW_FILE = """
from trainprobe.analysis.compare.error_model.terms import Allowance, Family


def forward(call, out):
    return Allowance((call.inputs[0].relative + 1e-3) * out.norm)


def backward(call, out):
    return Allowance((call.gradient.relative + 1e-3) * out.norm)


FAMILIES = [Family(".*[.]Approximate", forward, backward)]
"""


class Approximate(torch.autograd.Function):
    """A kernel whose error, by design, is far above float32's rounding."""

    @staticmethod
    def forward(ctx, x):
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(Approximate.seed)).numpy()
        return torch.from_numpy(x.detach().numpy() * (1 + 5e-4 * noise))

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.fixture
def register(tmp_path, monkeypatch):
    def add(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
        monkeypatch.setattr(families, "FILES", [*families.FILES, name])
        families.family.cache_clear()

    yield add
    families.family.cache_clear()
    sys.modules.pop(f"{families.__name__}.approximate", None)


def test_a_new_family_changes_what_compare_accepts(record, register):
    def job(seed):
        Approximate.seed = seed
        fit(mlp(Lambda(Approximate.apply)), count=1)

    runs = record(job, 0, steps="0"), record(job, 1, steps="0")
    assert place(trainprobe.compare(*runs), "phase", "module") == ("forward", "1")
    register("approximate", NEW_FILE)
    assert trainprobe.compare(*runs).verdict == "match"


def test_every_file_of_families_is_registered():
    files = {
        path.stem for path in pathlib.Path(families.__file__).parent.glob("*.py") if "FAMILIES = " in path.read_text()
    }
    assert files == set(families.FILES)
