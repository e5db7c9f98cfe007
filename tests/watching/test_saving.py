"""A rank that saves a checkpoint is not stalled, for as long as it gets on with it."""

import threading
import time

import msgspec
import pytest
import torch

from trainprobe.analysis.watch.heartbeats import Cluster
from trainprobe.analysis.watch.watcher import detect
from trainprobe.collect.watch import heartbeat_writer, saving
from trainprobe.collect.watch.stopwatch import Stopwatch
from trainprobe.store.folder import Folder
from trainprobe.store.run import live


class Slow:
    def __reduce__(self):
        time.sleep(0.6)
        return int, ()


def with_torch(path):
    torch.save(Slow(), path)


def by_hand(path):
    with open(path, "wb", buffering=0) as file:
        for _ in range(60):
            file.write(bytes(1 << 18))
            time.sleep(0.01)


def idles(path):
    time.sleep(0.6)


def idles_while_a_thread_writes(path):
    writer = threading.Thread(target=by_hand, args=[path])
    writer.start()
    writer.join()


@pytest.mark.parametrize(
    ("work", "quiet_seconds", "is_stalled"),
    [
        (with_torch, 60, False),
        (by_hand, 0.2, False),
        (with_torch, 0.1, True),
        (idles, 60, True),
        (idles_while_a_thread_writes, 60, True),
    ],
)
def test_a_long_step_is_a_stall_unless_it_saves(work, quiet_seconds, is_stalled, tmp_path, monkeypatch):
    for name, seconds in (("_SECONDS", 0.05), ("_LONG_STEP_SECONDS", 0), ("_AFTER_CAPTURE_SECONDS", 0.2)):
        monkeypatch.setattr(heartbeat_writer, name, seconds)
    monkeypatch.setattr(saving, "_QUIET_SECONDS", quiet_seconds)
    folder = Folder(str(tmp_path))
    beating = heartbeat_writer.HeartbeatWriter(folder, folder, (0, 2), Stopwatch())
    try:
        work(tmp_path / "checkpoint")
        heartbeat = msgspec.json.decode(folder.read(live.HEARTBEAT), type=live.Heartbeat)
    finally:
        beating.stop(failed=False)
    waiting = msgspec.structs.replace(heartbeat, rank=1, activity="communication", is_capturing=False)
    for each in (heartbeat, waiting):
        each.activity_age = 100
    cluster = Cluster()
    cluster.update([heartbeat, waiting], None)
    assert [finding.code for finding in detect(cluster)] == ["stalled-rank"] * is_stalled
