"""Which rank stands for a job that failed, in each order in which its ranks can end."""

import pytest

from trainprobe.store.folder import Folder
from trainprobe.store.run.ending import read_ending
from trainprobe.store.run.writer import write_json

COLLECTIVE, OWN, STALE = {"state": "failed", "activity": "communication"}, {"state": "failed"}, {"step": 3}
FINISHED = {"state": "finished"}
# For each rank: when it raised or finished, when its process ended, and its last heartbeat. Rank 1 is the cause.
JOBS = {
    "killed, and both others tell": [(10.1, 11, COLLECTIVE), (None, 10.5, STALE), (10.2, 11, COLLECTIVE)],
    "killed, and one is stopped before it tells": [(10.1, 11, COLLECTIVE), (None, 10.5, STALE), (10.2, 11, STALE)],
    "killed, and both are stopped before they tell": [(10.1, 11, STALE), (None, 10, STALE), (10.2, 11, STALE)],
    "killed, with no monitor": [(10.1, 11, None), (None, 10, None), (10.2, 11, None)],
    "killed, which the command sees a little late": [(10, 11, None), (None, 10.02, None), (10.2, 11, None)],
    "raised, and the launcher kills the others": [(None, 12, None), (10, 11, None), (None, 12, None)],
    "raised and hung, until another aborts": [(None, 610, None), (10, 611, None), (None, 612, None)],
    "raised, and another aborts at once": [(None, 10.02, STALE), (10, 11, OWN), (10.1, 11, COLLECTIVE)],
    "raised while saving, after the others had finished": [(8, 9, FINISHED), (10, 11, None), (8, 9, FINISHED)],
    "raised, and its victim ends sooner": [(10, 11, COLLECTIVE), (10.3, 12, OWN), (None, 13, STALE)],
}


@pytest.mark.parametrize("name", JOBS)
def test_the_cause_stands_for_the_job(name, tmp_path):
    run = Folder(str(tmp_path))
    workers, exits = {rank: run.child(f"rank{rank}") for rank in range(3)}, run.child("exits")
    for folder in (*workers.values(), exits):
        folder.claim()
    for rank, (ended, _, heartbeat) in enumerate(JOBS[name]):
        write_json(workers[rank], "worker.json", {"pid": rank, "command_id": "a"})
        if ended:
            how = {"how": "finished"} if heartbeat == FINISHED else {"how": "exception", "exception": "RuntimeError"}
            write_json(workers[rank], "end.json", how | {"time": ended})
        if heartbeat:
            write_json(workers[rank], "pulse.json", heartbeat)
    write_json(exits, "a.json", {"code": 1, "exits": {str(rank): own[1] for rank, own in enumerate(JOBS[name])}})
    ending = read_ending(run, {"version": 2}, workers)
    assert (ending.how, ending.rank) == ("failed", 1)
    assert ending.text.startswith("lost rank 1") == name.startswith("killed")
