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
    run, watched = overrides.pop("record", None), overrides.pop("watch", None)
    observed = (
        record(run, steps="0-1") if run else monitor(watched, interval=2) if watched else contextlib.nullcontext()
    )
    with planted(overrides.pop("plant", None), overrides["framework"]), observed:
        results.append([vars(step) for step in Trainer(config, overrides=overrides).train()])
if os.environ.get("MS_NODE_ID", "0") == "0" and os.environ.get("MS_ROLE") != "MS_SCHED":
    pathlib.Path(sys.argv[2]).write_text(json.dumps(results))
