"""A NaN or an infinity planted below the recorder, in a kernel drawn at random from a model of the suite."""

import dataclasses
import math
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trainprobe
from tests.suite.training import prepare, train

_SKIPPED = ("empty", "_local_scalar", "detach", "lift", "ones", "zeros", "scalar_tensor", "full")


@dataclasses.dataclass
class Outcome:
    kernel: str
    phase: str
    module: str
    step: int
    did_harm: bool  # by a look at the job itself
    trace: object

    @property
    def is_right(self):
        origin = self.trace.origin
        if not self.did_harm:
            return self.trace.verdict == "finite"
        return bool(origin) and (origin["phase"], origin["step"], origin["module"]) == (
            self.phase,
            self.step,
            self.module,
        )


class Planter(TorchDispatchMode):
    """Counts the kernels of the model's passes, and spoils an element of the one at `turn`."""

    def __init__(self, model, turn=-1, value=math.nan, position=0.0):
        super().__init__()
        self.count, self.step, self.hit = 0, 0, None
        self._turn, self._value, self._position = turn, value, position
        self._stack, self._owners = [], {}
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._enter(path))
            module.register_forward_hook(lambda *_: self._leave())

    def _enter(self, path):
        self._claim_nodes()
        self._stack.append(path)

    def _leave(self):
        self._claim_nodes()
        self._stack.pop()

    def _claim_nodes(self):
        number = torch._C._autograd._get_sequence_nr() - 1
        while self._stack and number >= 0 and number not in self._owners:
            self._owners[number], number = self._stack[-1], number - 1
        self._owners.setdefault(number, "")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        node, name = torch._C._current_autograd_node(), func.overloadpacket.__name__
        module = self._owners.get(node._sequence_nr()) if node else self._stack[-1] if self._stack else None
        first = result[0] if isinstance(result, tuple | list) and result else result
        is_float = isinstance(first, torch.Tensor) and first.is_floating_point() and first.numel()
        is_own = is_float and not func.is_view and not any(first is arg for arg in args) and "view" not in name
        if module is not None and is_own and not name.removeprefix("new_").startswith(_SKIPPED):
            if self.count == self._turn:
                index = torch.unravel_index(torch.tensor(int(self._position * first.numel())), first.shape or (1,))
                first[index if first.dim() else ()] = self._value
                self.hit = name, "backward" if node else "forward", module
            self.count += 1
        return result


def count_kernels(job):
    planter = Planter(model := prepare(job))
    with planter:
        train(job, model)
    return planter.count


def plant(job, kernels, seed, folder, level="api"):
    draw = random.Random(seed)
    turn, model = draw.randrange(kernels), prepare(job)
    planter = Planter(model, turn, draw.choice([math.nan, math.inf, -math.inf]), draw.random())
    with trainprobe.record(folder, level=level), planter:
        losses = train(job, model)
    weights = [*model.parameters(), *(buffer for name, buffer in model.named_buffers() if "running" in name)]
    did_harm = not (all(map(math.isfinite, losses)) and all(weight.isfinite().all() for weight in weights))
    kernel, phase, module = planter.hit
    return Outcome(kernel, phase, module, turn * job.steps // kernels, did_harm, trainprobe.overflow(folder))
