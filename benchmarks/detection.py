"""The detection floor: how small a fault is still placed rightly, at places drawn at random.

The suite's faults were chosen; these are not. Each trial adds noise to one forward kernel in step 0, on top
of the simulated device's rounding, at some multiple of the healthy pair's error at that place.
"""

import math
import pathlib
import random
import statistics
import tempfile

import torch

import trainprobe
from tests.suite.faults import noisy
from tests.suite.kernels import Kernel
from tests.suite.scoring import Recordings, table
from tests.suite.training import Job, NotPlanted
from trainprobe.analysis.compare.thresholds import MARGIN

KERNELS = {
    "linear": ("mm", "addmm"),
    "addmm": ("addmm",),
    "conv2d": ("convolution",),
    "layer_norm": ("native_layer_norm",),
    "gelu": ("gelu",),
    "silu": ("silu",),
    "tanh": ("tanh",),
    "scaled_dot_product_attention": ("_scaled_dot_product_flash_attention_for_cpu",),
}
PRECISIONS = {"float32": "float32", "bfloat16": "autocast", "float16": "float16"}
MULTIPLES = (3, 4, 6, 10, 30)
PLACES = 24


def places(precision: str, recordings: Recordings) -> list[tuple[Job, dict]]:
    found = []
    for model in ("llama", "gpt2", "bert", "convnext"):
        job = Job(model, precision, steps=1, seed=3)
        rows = table(recordings.of(job), recordings.of(job.but(other_rounding=True)))
        rows = [row for row in rows if (row["phase"], row["kind"]) == ("forward", "api") and row["error"]]
        found += [(job, row) for row in rows if row["op"].rpartition(".")[2] in KERNELS]
    return found


def is_found(job: Job, row: dict, corrupt, recordings: Recordings) -> bool:
    for op in KERNELS[row["op"].rpartition(".")[2]]:  # a linear layer has one kernel with a bias, another without
        try:
            target = recordings.of(job.but(other_rounding=True, kernel=Kernel(op, row["module"], corrupt)))
        except NotPlanted:
            continue
        origin = trainprobe.compare(recordings.of(job), target).origin
        if origin and (origin["phase"], origin["module"], origin["op"]) == ("forward", row["module"], row["op"]):
            return True
    return False


def one_element(size: float):
    """Adds to one element as much error as `noisy(size)` adds to them all."""

    def corrupt(result, args):
        flat = result.flatten().clone()
        flat[len(flat) // 3] += size * result.float().norm()
        return flat.reshape(result.shape)

    return corrupt


def main() -> None:
    torch.set_num_threads(1)
    print("| | Healthy error | Floor |", " | ".join(f"{n}×" for n in MULTIPLES), "| One element, 10× | 30× |")
    print("|---|" + "---|" * (len(MULTIPLES) + 4))
    for dtype, precision in PRECISIONS.items():
        with tempfile.TemporaryDirectory() as scratch:
            recordings = Recordings(pathlib.Path(scratch))
            every = places(precision, recordings)
            drawn = random.Random(0).sample(every, PLACES)
            # Independent errors add in squares, so this makes the total the stated multiple.
            trials = [(noisy, n) for n in MULTIPLES] + [(one_element, n) for n in (10, 30)]
            shares = [
                statistics.mean(
                    is_found(job, row, fault(math.sqrt(n * n - 1) * row["error"]), recordings) for job, row in drawn
                )
                for fault, n in trials
            ]
        healthy = statistics.median(row["error"] for _, row in every)
        floor = statistics.median(1.1 * MARGIN * row["expected"] for _, row in every)
        print(
            f"| {dtype} | {healthy:.1e} | {floor:.1e} |",
            " | ".join(f"{share:.0%}" for share in shares),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
