"""Compiled models under DDP, and compiled layers under FSDP, on two real ranks."""

import os
import subprocess
import sys

import pytest

import trainprobe
from tests.runs import ROOT, codes, place

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.compiled.ranks", folder]
    words, environment = [sys.executable, "-m", "torch.distributed.run", *launch], {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, cwd=ROOT, timeout=900)
    assert done.returncode == 0 and "recording stopped" not in done.stderr, done.stderr
    return folder


@pytest.mark.parametrize("layout", ["replicated", "sharded"])
def test_only_a_miscompilation_is_a_fault(layout, runs):
    eager, healthy, faulty = (runs / f"{layout}-{name}" for name in ("eager", "healthy", "faulty"))
    assert [trainprobe.compare(*pair).verdict for pair in ((eager, healthy), (healthy, eager))] == ["match"] * 2
    for comparison in (trainprobe.compare(faulty), trainprobe.compare(runs / "sharded-eager", faulty)):
        assert place(comparison, "module") == ("layers.0.mlp.act",)
    comparison = trainprobe.compare(eager, faulty)
    assert (place(comparison, "module"), codes(comparison, "error")) == (("layers.0.mlp.act",), ["miscompiled"])
