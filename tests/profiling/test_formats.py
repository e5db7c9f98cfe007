"""A new trace format takes one reader and one line that registers it."""

import importlib
import pathlib

import pytest

import trainprobe
from trainprobe.analysis.profile.readers import registry
from trainprobe.analysis.profile.trace.events import Kind

MS = 1_000_000


def read_kernel_list(events, files, source):
    """Each line is a step, a kernel's name, its start and its duration."""
    events.facts.device = "gpu"
    for line in pathlib.Path(files[0].path).read_text().splitlines():
        step, name, start, duration = line.split()
        events.add(Kind.KERNEL, name, ("device", "0"), int(start) * MS, int(duration) * MS, step=int(step))


@pytest.fixture
def registered():
    registry.FORMATS.append(registry.Format("kernel-list", r".*\.kernels", f"{__name__}:read_kernel_list"))
    yield
    registry.FORMATS.pop()


@pytest.mark.parametrize("named, ranks", [("", [0, 1]), ("rank1.kernels", [1])])
def test_a_registered_format_is_found_and_analysed(tmp_path, registered, named, ranks):
    for rank in (0, 1):
        (tmp_path / f"rank{rank}.kernels").write_text("3 gemm 1 6\n3 softmax 7 2\n4 gemm 9 6\n4 softmax 15 2\n")
    tables = trainprobe.analyze(tmp_path / named).tables
    assert [(row["rank"], row["step"]) for row in tables["steps"]] == [(r, s) for r in ranks for s in (3, 4)]
    assert {row["kernel"]: row["time_ms"] for row in tables["kernels"]} == {"gemm": 6, "softmax": 2}


def test_every_format_names_a_reader_that_exists():
    assert len({found.name for found in registry.FORMATS}) == len(registry.FORMATS)
    for found in registry.FORMATS:
        module, _, function = found.reader.partition(":")
        assert callable(getattr(importlib.import_module(module, registry.__package__), function))
