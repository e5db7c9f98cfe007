import functools
import gc
import json

import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.memory import leaky, models
from tests.runs import cli
from trainprobe.collect.backends.pytorch.memory.history_source import HistorySource
from trainprobe.collect.memory.allocation_log import AllocationLog, Call
from trainprobe.store.folder import Folder
from trainprobe.store.run.memory import kept_steps

MODELS = {
    "h.*": functools.partial(models.gpt2, 512, n_layer=4, n_embd=64, n_head=2, vocab_size=256),
    "stages.*": functools.partial(models.resnet, 8, 64, depths=[2, 2], hidden_sizes=[64, 128], embedding_size=16),
}


def kinds(report):
    return {row["kind"]: row["bytes"] for row in report.tables["kinds"]}


def own_peak(report):
    """Without the tensors that other tests have left in this process."""
    return report.peak["bytes"] - sum(row["bytes"] for row in report.tables["lines"] if row["op"] == "(untracked)")


@pytest.mark.parametrize("pattern", MODELS)
def test_the_peak_is_the_allocators_and_recomputing_saves_what_was_predicted(track, pattern):
    build = MODELS[pattern]
    report = trainprobe.explain_memory(track(models.train, build))
    assert track.result == models.train(build)
    plain = models.allocators_peak(lambda: models.train(build))
    assert own_peak(report) == pytest.approx(plain, rel=0.001)
    assert report.peak["attributed_bytes"] > 0.99 * plain
    row = next(row for row in report.tables["recomputation"] if row["module"].endswith(pattern))
    saved = plain - models.allocators_peak(lambda: models.train(build, recomputed=row["module"]))
    assert saved > 0.1 * plain and row["saving_bytes"] == pytest.approx(saved, rel=0.1)


def test_each_kind_has_its_true_size_module_and_line(track):
    def train():
        job = leaky.Job(2)
        return [job.step() for _ in range(3)]

    report = trainprobe.explain_memory(track(train))
    weights = list(leaky.Model().parameters())
    size = sum(weight.nbytes for weight in weights)
    assert report.peak["phase"] == "optimizer" and kinds(report)["activation"] == 4  # the loss
    assert [kinds(report)[kind] for kind in ("parameter", "gradient")] == [size, size]
    assert kinds(report)["optimizer_state"] == 2 * size + 4 * len(weights)
    by_module = {(row["module"], row["kind"]): row["bytes"] for row in report.tables["modules"]}
    assert by_module["layers.*.up", "gradient"] == 4 * (128 + 1) * 512 * 4
    sharding = next(finding for finding in report.findings if finding.code == "shard-optimizer")
    assert sharding.evidence["bytes"] == pytest.approx(2 * size * 7 / 8, rel=0.001)


def test_a_backward_allocation_has_the_forward_calls_place(track):
    blocks = pq.read_table(track(leaky.train, "plain", 2) / "rank0/memory/step1/blocks.parquet").to_pylist()
    places = {(b["line"], b["module"]) for b in blocks if b["op"] == "AddmmBackward0" and b["kind"] == "temporary"}
    assert (leaky.planted_line("hook"), "layers.3.up") in places


def test_a_recomputed_job_keeps_its_losses_and_shows_the_difference(track):
    def train(recomputes):
        job = leaky.Job(1024, recomputes=recomputes)
        return [job.step() for _ in range(2)]

    plain, recomputed = track(train, False), track(train, True)
    assert track.result == train(True)
    report = trainprobe.explain_memory(recomputed, against=plain)
    assert report.tables["steps"][-1]["step"] == 1
    assert "recompute" in {row["phase"] for row in report.tables["phases"]}
    change = report.tables["changed_kinds"][0]
    assert change["kind"] == "activation" and change["change_bytes"] < -10 << 20
    assert sum(row["change_bytes"] for row in report.tables["changed_kinds"]) == (
        report.peak["bytes"] - report.against["bytes"]
    )


def test_two_steps_differ_by_what_leaked(track, tmp_path):
    run = track(leaky.train, "global_list", 8)
    code, out, err = cli("memory", run, "--step", 6, "--against-step", 2, "--json", "--tables", tmp_path / "tables")
    (change,) = json.loads(out)["tables"]["changed_lines"]
    assert (change["line"], change["change_bytes"]) == (leaky.planted_line("global_list"), 4 * 128 * 512 * 4)
    assert code == 1 and "1 MiB more than" in err and (tmp_path / "tables/changed_lines.csv").exists()


@pytest.mark.parametrize("case", ["freed_late", "allocated_early", "left_idle"])
def test_a_wasted_lifetime_is_named_with_its_cost(track, case):
    findings = trainprobe.explain_memory(track(leaky.train, case, 3)).findings
    found = next(finding for finding in findings if finding.code == case.replace("_", "-"))
    assert found.line == leaky.planted_line(case) and found.evidence["bytes"] == pytest.approx(4 << 20, rel=0.05)


def test_gradients_that_are_zeroed_late_cost_what_was_said(track):
    late, early = (trainprobe.explain_memory(track(leaky.train, case, 3)) for case in ("stale_gradients", "plain"))
    found = next(finding for finding in late.findings if "gradients" in finding.message)
    assert found.evidence["bytes"] == pytest.approx(own_peak(late) - own_peak(early), rel=0.01)


def test_the_chosen_the_highest_and_the_last_step_are_kept(track):
    def train():
        job = leaky.Job(8)
        return [job.update(job.loss(512 if step == 5 else 8)) for step in range(9)]

    run = track(train, steps="2")
    assert {2, 5, 8} <= set(kept_steps(Folder(f"{run}/rank0/memory"))) <= {0, 1, 2, 5, 8}
    assert trainprobe.explain_memory(run).peak["step"] == 5
    code, _, err = cli("memory", run, "--step", 7)
    assert code == 2 and "were not kept; choose from" in err


def test_a_long_evaluation_is_cut_into_stretches_and_keeps_its_peak(track, monkeypatch):
    monkeypatch.setattr("trainprobe.collect.memory.tracker.MAX_MARKS", 300)

    def train():
        job = leaky.Job(8)
        with torch.no_grad():
            for rows in (8, 8, 8, 8, 4096, 8, 8, 8, 8):
                job.loss(rows)
        job.step()

    report = trainprobe.explain_memory(track(train))
    assert kinds(report)["temporary"] >= 2 * 4096 * 512 * 4 and len(report.tables["steps"]) == 1


def test_a_model_from_before_the_block_and_a_loader_with_workers(track):
    job = leaky.Job()
    job.step()

    def train():
        loader = torch.utils.data.DataLoader(_Probe(), batch_size=2, num_workers=1)
        return [(job.step(), batch.any().item())[1] for batch in loader]

    report = trainprobe.explain_memory(track(train))
    assert track.result == [False] * 3 and len(report.tables["steps"]) == 3
    assert report.peak["reserved_bytes"] is None
    assert kinds(report)["parameter"] == sum(weight.nbytes for weight in job.model.parameters())


class _Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.autograd._profiler_enabled() or torch._C._len_torch_function_stack() > 0


def test_an_evaluation_keeps_its_fast_path_and_compiled_code_its_graph(track):
    def run():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
        with torch.no_grad():
            result = layer(torch.randn(2, 16, 32)).sum().item()
        torch._dynamo.reset()
        job, graphs = leaky.Job(), []
        job.model = torch.compile(job.model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        return result, [job.step() for _ in range(3)], len(graphs)

    report = trainprobe.explain_memory(track(run))
    assert track.result == run() and kinds(report)["activation"] > 4 << 20


def test_the_scripts_own_profiler_takes_over(track, capsys):
    def train():
        job = leaky.Job()
        job.step(), job.step()
        with torch.profiler.profile() as profiler:
            job.step()
        return len(profiler.events())

    report = trainprobe.explain_memory(track(train))
    assert track.result > 100 and len(report.tables["steps"]) == 2
    assert "has started its own profiler" in capsys.readouterr().err


def test_a_failure_of_the_tracker_leaves_the_job_alone(track, monkeypatch, recorder_may_fail, capsys):
    monkeypatch.setattr(AllocationLog, "cut", lambda self: 1 / 0)
    track(leaky.train, "plain", 3)
    assert track.result == leaky.train("plain", 3) and "memory tracking stopped" in capsys.readouterr().err
    assert not torch.autograd._profiler_enabled() and not torch._C._len_torch_function_stack()
    assert not any("Tracker" in repr(callback) for callback in gc.callbacks)


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(1, 64), st.booleans()), max_size=60))
def test_the_ledgers_total_is_the_sum_of_what_is_live(actions):
    allocation_log, live, expected, totals = AllocationLog(on_host=True), {}, [], []
    for slot, size, cuts in actions:
        if live.pop(slot, None):
            allocation_log.free(64 * (slot + 1), 1, 0, 0)
        else:
            live[slot] = size
            allocation_log.allocate(64 * (slot + 1), size, 1, 0, 0)
        expected.append(sum(live.values()))
        totals += allocation_log.cut().allocated[1:].tolist() if cuts else []
    assert totals + allocation_log.cut().allocated[1:].tolist() == expected


class Allocator:
    """What torch.npu offers of its caching allocator."""

    def __init__(self):
        self.memory, self.history, self.counts, self.used = self, None, {"allocated": 7, "freed": 2}, 4096

    def is_initialized(self):
        return True

    def current_device(self):
        return 1

    def _record_memory_history(self, enabled, context=None, max_entries=0):
        self.history = [] if enabled else None

    def _snapshot(self):
        return {"device_traces": [[], self.history]}

    def memory_stats_as_nested_dict(self):
        totals = {"allocated_bytes": self.used, "reserved_bytes": 2 << 20}
        return {"allocation": {"all": self.counts}} | {name: {"all": {"current": n}} for name, n in totals.items()}

    def act(self, address, size):
        self.counts["allocated" if size > 0 else "freed"] += 1
        self.used += size
        actions = ["alloc"] if size > 0 else ["free_requested", "free_completed"]
        self.history += [{"action": action, "addr": address, "size": abs(size) - 32} for action in actions]


def test_an_allocators_history_is_put_in_order_with_the_calls():
    allocator, allocation_log = Allocator(), AllocationLog(on_host=False)
    source = HistorySource(allocator, "npu")
    source.start()
    for step in range(2):
        for line, acts in ((1, [(1 << 20, 1024), (2 << 20, 512)]), (2, [(1 << 20, -1024), (3 << 20, 2048)])):
            source.mark(allocation_log.enter, call := Call("op", "a.py", line))
            for act in acts:
                allocator.act(*act)
            source.mark(allocation_log.leave, call)
        allocator.act(2 << 20, -512), allocator.act(3 << 20, -2048)
        source.drain(allocation_log)
        timeline = allocation_log.cut()
        assert [(block.line, block.bytes) for block in timeline.blocks] == [(1, 1024), (1, 512), (2, 2048)], step
        assert (timeline.facts.device, timeline.peak, timeline.kinds_at(4)["unknown"]) == ("npu:1", 6656, 4096)
