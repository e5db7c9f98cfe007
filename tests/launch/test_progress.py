"""When a rank that uses the processor counts as working."""

import dataclasses
import os
import time

import pytest

from trainprobe.launch.liveness import Progress


@dataclasses.dataclass(eq=False)
class ThisProcess:
    age: float
    pid = os.getpid()
    is_running = True

    def read(self, name):
        return {"waiting": time.monotonic() - self.age}


@pytest.mark.parametrize(("age", "is_working"), [(0, False), (5, True)])
def test_a_spinning_rank_waits_only_while_it_keeps_saying_so(age, is_working):
    progress = Progress([ThisProcess(age)])
    progress.is_made(), progress.is_made()
    until = time.process_time() + 0.2
    while time.process_time() < until:
        pass
    assert progress.is_made() == is_working
