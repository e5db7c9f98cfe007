"""Heartbeats of a cluster that does not exist."""

import time

from trainprobe.store.run.live import Heartbeat, Pace


def pace(own=0.9, communication=0.1, data=0.05, usual=1.0):
    return Pace(own + communication, data, communication, own, own + communication, own, usual)


def heartbeat(rank, beat=0, size=16, **fields):
    fields = {"pace": pace(), "loss": 2.5, "host_bytes": 1 << 30, "step_age": 0.5, "step": beat, **fields}
    return Heartbeat(1, rank, size, f"node{rank // 8}", time.time() + beat * 1e-3, 1.0, **fields)


class Source:
    token = None

    def __init__(self):
        self.next = []

    def heartbeats(self):
        return iter(self.next)
