"""An engine or a trainer, as its first argument says. The second is the file of the rollouts."""

import json
import pathlib
import sys

import torch

from tests.by_token import jobs

role, rollouts = sys.argv[1], pathlib.Path(sys.argv[2])
model = jobs.model_of(dtype=torch.bfloat16, vocab_size=20_000)  # too large to be traced in every job
if role == "engine":
    rollouts.write_text(json.dumps(jobs.continuous(model.eval(), jobs.prompts_of(0))))
else:
    jobs.Job(model, lambda *_: json.loads(rollouts.read_text()), jobs.packed)()
