import dataclasses
import json
import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.runs import cli, data, mlp
from tests.watching.simulated import Source, heartbeat, pace
from trainprobe.analysis.watch.watcher import Watcher
from trainprobe.collect.watch.stopwatch import Stopwatch
from trainprobe.store.run import live

WAITING = {"activity": "communication", "step_age": 8, "activity_age": 7}


def told(change, seconds=12):
    """What is raised after `change(rank)` has set each rank's fields; None silences the rank."""
    source = Source()
    watcher, raised = Watcher(source), []
    for second in range(-3, seconds):
        fields = {rank: {} if second < 0 else change(rank) for rank in range(16)}
        source.next = [heartbeat(rank, second + 3, **own) for rank, own in fields.items() if own is not None]
        raised += [(c.finding.code, c.finding.rank, second) for c in watcher.look(100.0 + second)]
    return raised


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rank: {"pace": pace(1.4, 0.1) if rank == 9 else pace(0.9, 0.6)}, ("straggler", 9, 1)),
        (lambda rank: None if rank == 3 else WAITING | {"activity_age": 1}, ("stalled-rank", 3, 5)),
        (lambda rank: None if rank >= 8 else WAITING, ("lost-node", None, 5)),
        (lambda rank: {"step_age": 8, "activity_age": 8} if rank == 5 else WAITING, ("stalled-rank", 5, 0)),
        (lambda rank: {"pace": pace(0.9, 0.6)}, ("slow-down", None, 2)),
        (lambda rank: WAITING | {"activity_age": 70}, ("job-stalled", None, 0)),
        (lambda rank: None, ("job-silent", None, 5)),
        (lambda rank: {"state": "failed"} if rank == 2 else WAITING, ("rank-failed", 2, 0)),
    ],
)
def test_each_fault_is_told_once_and_alone(change, expected):
    assert told(change) == [expected]


@pytest.mark.parametrize(
    ("own", "code"),
    [(None, "stalled-rank"), ({"state": "finished"}, "rank-failed"), ({"activity_age": 9}, "stalled-rank")],
)
def test_the_rank_that_others_have_lost_comes_before_them(own, code):
    source = Source()
    watcher = Watcher(source)
    source.next = [heartbeat(rank) for rank in range(4)]
    watcher.look(100.0)
    victims = [heartbeat(rank, 9, state="failed", activity="communication") for rank in (0, 1, 3)]
    source.next = [*victims, *([heartbeat(2, 1, **own)] if own else [])]
    for now in (101.0, 107.0):
        watcher.look(now)
    assert [(found.code, found.rank) for found in watcher.current()] == [(code, 2), ("rank-failed", 0)]


@pytest.mark.parametrize(
    "change",
    [
        lambda rank: {"pace": pace(0.8 + rank / 100, 0.2 - rank / 100)},
        lambda rank: {"step_age": 500, "activity_age": 500},  # all of them evaluate
        lambda rank: {"pace": None, "step": 0} | (WAITING if rank else {"step_age": 30, "activity_age": 30}),
        lambda rank: {"pace": pace(29, 1, usual=30)} | (WAITING if rank else {"step_age": 8, "activity_age": 8}),
        lambda rank: {"pace": pace(3, 0.1), "is_capturing": True} if rank == 1 else {"pace": pace(0.9, 2.2)},
        lambda rank: {"pace": pace(0.002 if rank else 0.006, 0.005 if rank else 0.001, usual=0.004)},
        lambda rank: {"state": "finished"},
    ],
)
def test_a_healthy_job_is_left_alone(change):
    assert told(change) == []


def test_another_nodes_clock_is_no_silence():
    source = Source()
    source.next = [
        msgspec.structs.replace(own := heartbeat(rank), time=own.time - 30 * (rank >= 8)) for rank in range(16)
    ]
    assert Watcher(source).look(is_only_look=True) == []


@given(st.binary(max_size=40), st.integers(0, 200), st.text(min_size=1, max_size=20))
def test_only_an_untouched_order_with_the_token_is_taken(patch, place, other):
    order = live.Order("0123456789abcdef", "profile", [(0, 3)], 7, 2)
    signed = live.sign(order, "the job's own token, long")
    assert live.verify(signed, "the job's own token, long") == order
    assert live.verify(signed, other) is live.verify(signed, None) is None
    assert live.verify(signed[:place] + patch + signed[place + 1 :], "the job's own token, long") in (None, order)


@dataclasses.dataclass
class Device:
    """A stream's events, as torch.cuda has them."""

    now_ms: float = 0

    def is_current_stream_capturing(self):
        return False

    def Event(device, enable_timing):
        class Event:
            def record(self):
                self.at = device.now_ms

            def query(self):
                return True

            def elapsed_time(self, later):
                return later.at - self.at

        return Event()


def test_on_an_accelerator_a_wait_is_timed_on_the_stream():
    stopwatch = Stopwatch()
    stopwatch.device, stopwatch.in_backward = Device(), True
    stopwatch.time("communication", lambda: setattr(stopwatch.device, "now_ms", 250))
    with stopwatch.behind_the_device():
        assert stopwatch.now[0] == "communication"
    assert (stopwatch.take("communication"), stopwatch.take("communication"), stopwatch.now[0]) == (0.25, 0, "compute")


@pytest.fixture
def finished(tmp_path):
    import torch

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with trainprobe.monitor(tmp_path / "run", light=True, recordings=0):
        for step in range(5):
            (model(data(step)).square().mean() * (math.nan if step == 4 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return tmp_path / "run"


def test_the_monitors_findings_are_shown_and_a_finished_job_ends_the_watch(finished):
    code, out, _ = cli("watch", finished)
    assert code == 1 and "[not-finite]" in out and "NaN" in out and "1 finished" in out
    (row,) = json.loads(cli("watch", finished, "--json")[1])["ranks"]
    assert (row["step"], row["state"], row["alarms"]) == (5, "finished", 1)
    assert (finished / "live/token").stat().st_mode & 0o777 == 0o600
    assert "grad_norm" not in json.loads(cli("monitor", finished, "--json")[1])["curves"]


def test_a_hosts_name_stays_text_and_a_damaged_heartbeat_is_passed_over(finished):
    for rank, text in enumerate(
        [msgspec.json.encode(heartbeat(1)).replace(b"node0", rb"\u001b[2J[red]"), b"{", b"[]"], 1
    ):
        (finished / f"rank{rank}").mkdir()
        (finished / f"rank{rank}/pulse.json").write_bytes(text)
    out = cli("watch", finished, "--once")[1]
    assert "?[2J[red]" in out and "\x1b" not in out and "1 finished, 1 running" in out


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["watch"], "name the RUN"),
        (["watch", "nowhere"], "start the job with"),
        (["watch", "run", "run"], "name one RUN"),
        (["watch", "run", "--stacks"], "ask while it trains"),
        (["watch", "run", "--profile", "0"], "out of range"),
        (["watch", "run", "--patience", "nan"], "out of range"),
        (["watch", "run", "--webhook", "file:///etc/passwd"], "http://HOST:PORT"),
        (["watch", "run", "--serve", "x"], "HOST:PORT"),
        (["watch", "run", "--control"], "add `--serve"),
        (["watch", "http://127.0.0.1:1"], "TRAINPROBE_TOKEN"),
        (["launch", "--serve", "0", "true"], "add `--watch RUN`"),
    ],
)
def test_bad_input_gets_one_line(finished, monkeypatch, words, remedy):
    monkeypatch.chdir(finished.parent)
    code, _, err = cli(*words)
    assert code == 2 and remedy in err and err.count("\n") == 1
