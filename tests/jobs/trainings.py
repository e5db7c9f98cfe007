"""Several trainings in one job, since msrun is slow to start: `trainings.py CONFIGS.json RESULTS.json`."""

import contextlib
import json
import os
import pathlib
import sys

from trainprobe import Trainer, monitor, record

sys.path.append(str(pathlib.Path(__file__).parents[2]))
from tests.train.faults import planted

results = []
for config, overrides in json.loads(pathlib.Path(sys.argv[1]).read_text()):
    with contextlib.ExitStack() as stack:
        stack.enter_context(planted(overrides.pop("plant", None), overrides["framework"]))
        if expected := overrides.pop("as_on_ascend", None):
            from tests.train.ascend import as_on_ascend

            used = stack.enter_context(as_on_ascend())
        if run := overrides.pop("record", None):
            stack.enter_context(record(run, steps="0-1"))
        if watched := overrides.pop("watch", None):
            stack.enter_context(monitor(watched, interval=2))
        results.append([vars(step) for step in Trainer(config, overrides=overrides).train()])
    assert not (expected and results[-1]) or set(expected.split(",")) <= used.keys(), used
if os.environ.get("MS_NODE_ID", "0") == "0" and os.environ.get("MS_ROLE") != "MS_SCHED":
    pathlib.Path(sys.argv[2]).write_text(json.dumps(results))
