"""A fault in any one call of any model, planted below the recorder."""

import collections
import dataclasses
import math
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.suite.fused import Fused
from trainprobe.analysis.compare.checks.calls.judge_step import judge_step
from trainprobe.analysis.compare.checks.calls.step_pair import StepPair
from trainprobe.analysis.compare.checks.calls.tally import Tally
from trainprobe.collect.backends.pytorch.operators import describe
from trainprobe.numerics.dtypes import is_float, unit
from trainprobe.store.run.reader import open_run
from trainprobe.store.run.schema import Role
from trainprobe.store.steps.step import Step


@dataclasses.dataclass(frozen=True)
class Place:
    phase: str
    module: str
    op: str
    occurrence: int  # among the module's calls of that operator
    noise: float  # the healthy pair's relative error there, and at least the rounding of the run's dtype
    is_fused: bool
    module_noise: float = 0.0  # the same where that module's result, or its input's gradient, leaves it

    def is_listed_by(self, finding):
        modules = finding.evidence.get("modules", [finding.module])
        named = {"phase": finding.evidence.get("phase"), "module": self.module, "op": finding.op}
        return self.module in modules and self.is_named_by(named)

    def is_named_by(self, origin):
        """Code that only one run has is named by its module."""
        wanted = ("phase", "module") if self.is_fused else ("phase", "module", "op")
        return origin is not None and all(origin[name] == getattr(self, name) for name in wanted)


class _Measured(StepPair):
    def __init__(self, bench, target):
        super().__init__(0, *(Step(open_run(run).workers[0].steps[0]) for run in (bench, target)), Tally(0, 0.0))
        self.errors = {}
        judge_step(self)

    def accept(self, link, gap, *rest):
        self.errors.setdefault(link.target, gap.relative)  # in a follower, before it is replaced
        super().accept(link, gap, *rest)

    def error_at(self, tensor):
        """Or, if only the target has that tensor, at the first one after it that both runs have."""
        calls = self.target.calls
        for call in range(self.target.tensors.call[tensor] + 1, calls.count):
            if tensor in self.errors:
                break
            if tensor in calls.inputs[call] and calls.outputs[call] and calls.kind[call] != "module":
                tensor = calls.outputs[call][0]
        return self.errors.get(tensor, math.inf)


def places(bench, target):
    """In a healthy pair's step 0: each shared call that computes floats, and each of the target's fused functions."""
    pair = _Measured(bench, target)
    calls, tensors = pair.target.calls, pair.target.tensors
    seen, occurrences = collections.Counter(), {}
    backward_rows = {calls.forward[call]: call for call in pair.target.calls_of("module") if calls.forward[call] >= 0}
    for call in range(calls.count):
        phase, key = calls.phase[call], (calls.module[call], calls.op[call])
        if calls.kind[call] not in ("api", "function") or not calls.outputs[call]:
            continue
        result, is_fused = max(calls.outputs[call], key=tensors.size.__getitem__), key[1].startswith(Fused.__module__)
        is_ordinary = is_float(tensors.dtype[result]) and tensors.norm[result] > 0
        is_ordinary &= not (tensors.infs[result] or tensors.extremes[result])
        if phase == "forward" and (calls.parent[call] >= 0 or is_fused):
            seen[key] += 1
            is_computed = tensors.role[result] is Role.RESULT and tensors.call[result] == call
            if (
                is_computed
                and tensors.requires_grad[result]
                and calls.kind[call] == ("function" if is_fused else "api")
            ):
                occurrences[call] = seen[key] - 1
        source = call if phase == "forward" else calls.forward[call]
        if source in occurrences and is_ordinary and (is_fused or pair.target.partner[call] >= 0):
            noise = max(pair.error_at(result), unit(tensors.dtype[result]), pair.precision.coarsest)
            if math.isfinite(noise):
                module = calls.parent[source] if phase == "forward" else backward_rows.get(calls.parent[source], -1)
                leaving = [pair.errors.get(n, 0.0) for n in calls.outputs[module][:1]] if module >= 0 else []
                module_noise = max([noise, *filter(math.isfinite, leaving)])
                yield Place(phase, *key, occurrences[source], noise, is_fused, module_noise)


def exact_noise(size):
    """Also for a tensor of one element, its relative size is `size`."""

    def corrupt(result, args):
        noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(7))
        return result + noise * (size * result.float().norm() / noise.norm())

    return corrupt


def _first_tensor(result):
    while isinstance(result, tuple | list) and result:
        result = result[0]
    return result if isinstance(result, torch.Tensor) else None


class Planted(TorchFunctionMode):
    old_device = None  # the recorder then stays above this mode, and sees only the wrong result

    def __init__(self, model, *faults):
        """Each fault is a place, and the function that corrupts its result."""
        super().__init__()
        self._faults = {(place.module, place.op, place.occurrence, place.phase): corrupt for place, corrupt in faults}
        self._paths, self._seen = [], collections.Counter()
        self._patch = mock.patch.object(Fused, "observe", self._in_fused)
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._paths.append(path))
            module.register_forward_hook(lambda *_: self._paths.__delitem__(-1))

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *details):
        self._patch.stop()
        return super().__exit__(*details)

    def _next(self, op):
        """The faults of this call, by phase."""
        key = "".join(self._paths[-1:]), op
        self._seen[key] += 1
        return {phase: self._faults.get((*key, self._seen[key] - 1, phase)) for phase in ("forward", "backward")}

    def _in_fused(self, function, ctx, phase, result):
        if phase == "forward":
            ctx.faults = self._next(f"{function.__module__}.{function.__qualname__}")
        return _wrong(ctx.faults[phase], result) if ctx.faults[phase] else result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensor = args[0] if func is torch.Tensor.__setitem__ else _first_tensor(result)
        if tensor is not None and self._paths:
            faults = self._next(describe(func).name)
            if faults["forward"]:
                tensor.data.copy_(_wrong(faults["forward"], tensor))
            if faults["backward"]:
                tensor.grad_fn.register_hook(
                    lambda gradients, _: tuple(None if g is None else _wrong(faults["backward"], g) for g in gradients)
                )
        return result


def _wrong(corrupt, tensor):
    with torch._C.DisableTorchFunction(), torch.no_grad():
        return corrupt(tensor, None).to(tensor.dtype)
