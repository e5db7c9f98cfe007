"""Running the jobs of slow_job.py, and what each must be told."""

import os
import pathlib
import subprocess
import sys

from tests.profiling.slow_job import RANKS

JOB = pathlib.Path(__file__).with_name("slow_job.py")
CODES = {
    "loader": "starved-loader",
    "straggler": "straggler",
    "optimizer": "unfused-optimizer",
    "optimizer_large": "unfused-optimizer",
    "collectives": "small-collectives",
    "collector": "gc-pauses",
    "attention": "unfused-attention",
    "recompilation": "recompilation",
    "tiny_operators": "host-bound",
    "logging": "python-stall",
    "pipeline": "pipeline-bubble",
}
# Left alone, malloc gives large blocks back in some runs and not in others, which changes a step's time twofold.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
TUNED = ("tuned", "tuned_ddp")


def run(case, *words, profile=None):
    """Returns the last loss and the time of a step in milliseconds."""
    command = [sys.executable, JOB, case, *words]
    if case in RANKS:
        launcher = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {RANKS[case]}"
        command[1:1] = launcher.split()
    if profile is not None:
        command = [sys.executable, "-m", "trainprobe", "profile", "-o", profile, "--overwrite", "--", *command]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | STEADY)
    assert done.returncode == 0 and "stopped at" not in done.stderr, done.stderr
    loss, time = done.stdout.split()[-2:]
    return loss, float(time)


def planted_line(case, rank):
    """Each stage of the pipeline waits at a line of its own, and timing decides which of them is named."""
    lines = JOB.read_text().splitlines()
    found = [number for number, line in enumerate(lines, 1) if line.endswith(f"# planted: {case}")]
    return found[rank if len(found) > 1 else 0] if found else None
