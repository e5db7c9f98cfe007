"""DDP, FSDP and ZeRO against one process; corruption within one run; the same on a cluster."""

import json
import shutil

import pytest

import trainprobe
from tests.launch.jobs import free_port
from tests.layouts.cluster import dask_cluster
from tests.layouts.wrapped import record_all
from tests.runs import cli, codes, edit_json, place
from tests.train.ranks import on_ranks
from trainprobe.common import pools

HEALTHY = ["ddp", "zero", "fsdp1", "fsdp2"]
FAULTY = ["sum", "never synchronised", "corrupt", "batch norm", "dropout", "kernel", "link", "sound", "frozen", "nan"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrappers")
    on_ranks(1, record_all, folder, ["one", "one with batch norm", "one with dropout", "one with nan"])
    on_ranks(2, record_all, folder, HEALTHY + FAULTY)
    return folder


@pytest.mark.parametrize("name", HEALTHY)
def test_a_wrapper_matches_one_process(runs, name):
    comparison = trainprobe.compare(runs / "one", runs / name)
    assert (comparison.verdict, codes(comparison, "warning")) == ("match", []), comparison.findings
    assert ("norms-only" in codes(comparison)) == (name == "fsdp1")  # its shards are stretches of one flat weight
    assert trainprobe.compare(runs / name).verdict != "diverged"


@pytest.mark.parametrize(
    ("reference", "name", "expected"),
    [
        ("one", "sum", ("gradients-scaled", "communication", "", 0)),
        ("one", "never synchronised", ("gradient-differs", "communication", "", 0)),
        ("one", "corrupt", ("module-differs", "forward", "4", 1)),
        ("one with batch norm", "batch norm", ("module-differs", "forward", "1", 0)),
    ],
)
def test_what_data_parallelism_changes_is_placed(runs, reference, name, expected):
    comparison = trainprobe.compare(runs / reference, runs / name)
    assert (*codes(comparison, "error"), *place(comparison, "phase", "module", "rank")) == expected


def test_other_dropout_masks_are_no_fault(runs):
    comparison = trainprobe.compare(runs / "one with dropout", runs / "dropout")
    assert (comparison.verdict, codes(comparison, "warning")) == ("inconclusive", ["random-draw-differs"])


def test_corruption_shows_within_one_run(runs):
    assert trainprobe.compare(runs / "sound").verdict == "match"
    assert place(trainprobe.compare(runs / "kernel"), "module", "op", "rank") == ("1", "torch.nn.functional.gelu", 1)
    # Two ranks make no majority, but only one of them holds the sum of what went in.
    assert place(trainprobe.compare(runs / "link"), "op", "rank") == ("torch.distributed.all_reduce", 0)


def test_a_frozen_weight_that_differs_on_one_rank(runs):
    assert place(trainprobe.compare(runs / "frozen"), "phase", "module", "rank") == ("weight", "0", 1)


def test_nan_in_both_layouts_is_no_match(runs):
    comparison = trainprobe.compare(runs / "one with nan", runs / "nan")
    assert comparison.verdict == "inconclusive" and "non-finite" in codes(comparison)


@pytest.mark.parametrize("change", [{"complete": False}, {"update_skipped": True}])
def test_steps_that_were_cut_short_or_skipped_are_no_match(runs, tmp_path, change):
    copies = [shutil.copytree(runs / name, tmp_path / name) for name in ("one", "fsdp2")]
    for marker in tmp_path.glob("*/rank*/step*/step.json"):
        edit_json(marker, **change)
    assert trainprobe.compare(*copies).verdict == "inconclusive"
    assert trainprobe.compare(copies[1]).verdict == ("inconclusive" if "complete" in change else "match")


def test_one_rank_cannot_be_checked_against_itself(runs):
    code, _, errors = cli("compare", runs / "one")
    assert code == 2 and "only one rank" in errors


def test_damaged_marginals_are_refused_in_one_line(runs, tmp_path):
    run = shutil.copytree(runs / "ddp", tmp_path / "run")
    (run / "rank1/step0/margins.parquet").write_bytes(b"PAR1")
    code, _, errors = cli("compare", runs / "one", run)
    assert code == 2 and "margins.parquet is damaged" in errors and errors.count("\n") == 1


def test_a_cluster_gives_the_same_results(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs)  # the workers have another working folder
    with dask_cluster(tmp_path) as address:
        for names in (["one", "corrupt"], ["ddp", "corrupt"], ["kernel"]):
            local, clustered = (cli("compare", *names, "--json", *more) for more in ([], ["--cluster", address]))
            assert (clustered[0], json.loads(clustered[1])) == (1, json.loads(local[1]))
        cli("compare", "ddp", "corrupt", "-o", tmp_path / "local")
        cli("compare", "ddp", "corrupt", "-o", tmp_path / "clustered", "--cluster", address)
    assert (tmp_path / "local/calls.csv").read_text() == (tmp_path / "clustered/calls.csv").read_text()


def test_a_cluster_that_is_not_there(runs, monkeypatch):
    monkeypatch.setattr(pools, "_CONNECT_SECONDS", 0.2)
    for address in (f"tcp://127.0.0.1:{free_port()}", "nonsense://127.0.0.1:1", "tcp://127.0.0.1:port"):
        code, _, errors = cli("compare", runs / "one", runs / "ddp", "--cluster", address)
        assert code == 2 and "cannot reach a Dask scheduler" in errors and errors.count("\n") == 1
