"""Many pre-checks through one clean process, which takes longer to start than they take."""

import contextlib
import itertools

import torch

from trainprobe.analysis.precheck.check import Precheck, check_case, clean_process, plan
from trainprobe.analysis.precheck.checker import Options
from trainprobe.api.collecting import collecting
from trainprobe.collect.settings import Settings
from trainprobe.common.spans import parse_spans
from trainprobe.replay.references import Sources
from trainprobe.replay.signatures import DEFAULT_STEPS
from trainprobe.store.run.reader import open_run

STEPS = parse_spans(DEFAULT_STEPS, "steps")


@contextlib.contextmanager
def checking(folder, references=None, framework="pytorch"):
    """Yields check(function, *args, online=True), which records the function and returns its pre-check."""
    numbers = itertools.count()
    with clean_process(Options(framework, references or Sources())) as process:

        def check(function, *args, online=True, only=None):
            check.run = str(folder / f"run{next(numbers)}")
            with collecting("precheck", Settings(check.run, STEPS, precheck=online), overwrite=False):
                check.returned = function(*args)
            return again(check.run, only)

        def again(run, only=None):
            cases = [case for case in plan(open_run(run), None, None, []) if only is None or case.call.op in only]
            return Precheck([(case, check_case(process, case)) for case in cases])

        check.again = again
        yield check


def blamed(result, severity="error"):
    return {(f.op, f.evidence["phase"]) for f in result.findings if f.severity == severity}


class _Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.zeros(1))  # a module without one starts no recording

    def forward(self, *tensors):
        return self.function(*tensors)


def call(function, *tensors, around=contextlib.nullcontext):
    """One pass through `function`, and back from each of its float results with random gradients."""
    tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    generator, module = torch.Generator().manual_seed(0), _Calls(function)
    with around():
        results = module(*tensors)
        results = results if isinstance(results, tuple | list) else [results]
        roots = [result for result in results if isinstance(result, torch.Tensor) and result.requires_grad]
        if roots:
            torch.autograd.backward(roots, [torch.randn(r.shape, generator=generator).to(r.dtype) for r in roots])


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def statuses(result):
    return {api.op.rpartition(".")[2]: api.status for api in result.apis}
