"""The job that `benchmarks.monitoring` times. It takes as many steps as each line of its input says."""

import json
import os
import pathlib
import sys
import time

import torch
import transformers

name, tool, scratch = sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])
sizes, length = {"gpt2": ({}, 512), "tiny": ({"n_embd": 32, "n_layer": 4, "n_head": 2, "vocab_size": 256}, 16)}[name]
torch.manual_seed(0)
transformers.logging.set_verbosity_error()
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

if tool == "msprobe":
    os.environ["MONITOR_OUTPUT_DIR"] = str(scratch / "msprobe")
    from msprobe.pytorch import TrainerMon

    # What trainprobe reads: activations and their gradients, weights and theirs, and Adam's moments.
    kinds = dict.fromkeys(["all_xy", *(f"{kind}_distribution" for kind in ("xy", "wg", "param", "mv"))], True)
    settings = {"targets": {}, "step_interval": 10, "format": "csv", "ops": ["norm", "max"], **kinds}
    (scratch / "monitor.json").write_text(json.dumps(settings))
    monitor = TrainerMon(str(scratch / "monitor.json"), params_have_main_grad=False)
    monitor.set_monitor(model, optimizer)


def steps(count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        tokens = torch.randint(model.config.vocab_size, (1, length))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


for line in sys.stdin:
    if tool == "turns":
        import trainprobe

        with trainprobe.monitor(scratch / "turns", interval=2, recordings=0, overwrite=True):
            result = {kind: steps(1) for kind in ("first", "ordinary", "sample")}
        result["plain"] = steps(1)
    else:
        seconds, pages = steps(int(line)), int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        result = {"seconds": seconds, "memory": pages * os.sysconf("SC_PAGE_SIZE")}
    print("\nRESULT", json.dumps(result), flush=True)
