"""The smallest fault that the pre-check finds, in kernels drawn at random from those that six models call."""

import pathlib
import random
import shutil
import statistics
import sys
import tempfile

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.precheck.checking import blamed, checking
from tests.precheck.kernels import MODELS, Wrong, job, run_job
from tests.suite import models
from tests.suite.faults import noisy, scaled

PLACES = int(sys.argv[1]) if sys.argv[1:] else 20
GROSS, OCTAVES = 0.5, {torch.float32: 22, torch.float16: 11, torch.bfloat16: 8}


def one_element(size):
    def corrupt(result, args):
        flat = result.flatten().double()
        flat[random.Random(len(flat)).randrange(len(flat))] += size * flat.square().mean().sqrt()
        return flat.reshape(result.shape)

    return corrupt


KINDS = {"A factor": scaled, "Noise": noisy, "One element": one_element}


class Census(TorchDispatchMode):
    """The kernels that compute a result of one dtype, up to the optimizer's."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.kernels, self.in_optimizer = dtype, set(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        is_backward = torch._C._current_autograd_node() is not None
        self.in_optimizer |= not is_backward and any(phase == "backward" for _, phase in self.kernels)
        name = func.overloadpacket.__name__
        computes = not func.is_view and "view" not in name and any(isinstance(a, torch.Tensor | list) for a in args)
        computes &= not name.endswith("_like") and "empty" not in name and bool(args) and not self.in_optimizer
        if computes and isinstance(first, torch.Tensor) and first.dtype == self.dtype and first.any():
            self.kernels.add((name, "backward" if is_backward else "forward"))
        return result


def sound_batch(*args):
    with _disable_current_modes():
        return models.batch(*args)


def places(dtype):
    """Each kernel and phase once, in a model that calls it."""
    found, precision = {}, str(dtype).removeprefix("torch.")
    for model in MODELS:
        training, census = job(model, precision).but(batch=sound_batch), Census(dtype)
        run_job(training, around_step=lambda census=census: census)
        for kernel in sorted(census.kernels):
            found.setdefault(kernel, []).append(training)
    chooser = random.Random(precision)
    return [(chooser.choice(found[kernel]), *kernel) for kernel in chooser.sample(sorted(found), PLACES)]


def floors(check, dtype, training, kernel, phase):
    """For each kind the least size found, to a factor of 2. None where even a gross one is not."""

    def errors(kind, size, only=None):
        def corrupt(result, args):
            return kind(size)(result, args) if result.dtype == dtype else result

        result = check(run_job, training, Wrong(training, kernel, corrupt, "", phase), only=only)
        shutil.rmtree(check.run)
        return {op for op, _ in blamed(result)}

    suspects, sizes = errors(noisy, GROSS), {}
    for name, kind in KINDS.items():
        found, missed = -1, OCTAVES[dtype]
        while suspects and missed - found > 1:
            middle = (found + missed) // 2
            found, missed = (middle, missed) if errors(kind, GROSS / 2**middle, suspects) else (found, middle)
        sizes[name] = GROSS / 2**found if found >= 0 else None
    print(dtype, training.model, kernel, phase, sizes, file=sys.stderr, flush=True)
    return sizes


def main():
    print("| |", " | ".join(KINDS), "|\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, checking(pathlib.Path(scratch)) as check:
        for dtype in OCTAVES:
            rows, cells = [floors(check, dtype, *place) for place in places(dtype)], []
            for name in KINDS:
                sizes = [row[name] for row in rows if row[name]]
                cells.append(f"{len(sizes)} of {PLACES}: {statistics.median_high(sizes):.1e} ({max(sizes):.1e})")
            print(f"| {str(dtype).removeprefix('torch.')} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
