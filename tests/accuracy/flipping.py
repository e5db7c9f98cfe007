"""A small job in which one bit of one kernel's result can be flipped."""

import dataclasses
import random

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainprobe
from tests.runs import Lambda

DTYPES = ["float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "int64"]
STEPS = 2


@dataclasses.dataclass(frozen=True)
class Place:
    step: int
    phase: str
    module: str
    kernel: int  # its number among all that the job runs
    result: int


class Net(nn.Module):
    def __init__(self, narrow):
        super().__init__()
        self.shift = Lambda(lambda ids: ids + 1)
        self.embedding, self.norm = nn.Embedding(40, 16), nn.LayerNorm(16)
        self.up, self.act, self.down = nn.Linear(16, 1400), nn.GELU(), nn.Linear(1400, 16)  # past 32,768 elements
        self.narrow, self.widen = Lambda(lambda x: x.to(narrow)), Lambda(lambda x: x.to(self.up.weight.dtype))
        self.head, self.choice = nn.Linear(16, 5), Lambda(lambda x: x.argmax(-1))

    def forward(self, ids):
        x = self.embedding(self.shift(ids) % 40)
        x = self.head(x + self.down(self.widen(self.narrow(self.act(self.up(self.norm(x)))))))
        return x, self.choice(x)


class Flip(TorchDispatchMode):
    """It lists the `places` of the job. At the `chosen` one, it flips a bit."""

    def __init__(self, dtype, chosen=None, seed=0):
        super().__init__()
        self.dtype, self.chosen, self.random = dtype, chosen, random.Random(seed)
        self.step, self.module, self.kernels = 0, None, 0
        self.written = {}  # by address: the module whose weight or state the optimizer writes there
        self._owners, self._places = {}, {}

    @property
    def places(self):
        return list(self._places.values())

    def follow(self, model):
        def enter(name):
            self.module, self._first_node = name, torch._C._autograd._get_sequence_nr()

        def leave(name):
            self._owners |= dict.fromkeys(range(self._first_node, torch._C._autograd._get_sequence_nr()), name)
            self.module = None

        for name, module in model.named_children():
            module.register_forward_pre_hook(lambda *_, name=name: enter(name))
            module.register_forward_hook(lambda *_, name=name: leave(name))

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        results, node = kernel(*args, **kwargs or {}), torch._C._current_autograd_node()
        self.kernels += 1
        for number, result in enumerate(results if isinstance(results, tuple) else [results]):
            if kernel.is_view or "view" in kernel.name() or getattr(result, "dtype", None) != self.dtype:
                continue
            if result.data_ptr() in self.written:  # of several writes, a later one may undo the flip
                phase, module, key = "optimizer", self.written[result.data_ptr()], result.data_ptr()
            elif node is None:  # further results are kept for the backward pass, and not returned
                phase, module, key = "forward", None if number else self.module, self.module
            else:  # autograd's own sums belong to no node
                is_sum = kernel.name().startswith("aten::add")
                phase, module = "backward", None if is_sum else self._owners.get(node._sequence_nr())
                key = self.kernels, number
            if module is not None:
                place = self._places[self.step, phase, key] = Place(self.step, phase, module, self.kernels, number)
                if place == self.chosen:
                    raw = torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage())
                    raw[self.random.randrange(len(raw))] ^= 1 << self.random.randrange(8)
        return results


def record(run, name, chosen=None, seed=0, **options):
    """Returns the places at which a tensor of the dtype `name` is computed."""
    dtype = getattr(torch, name)
    working = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.float32
    flip = Flip(dtype, chosen, seed)
    with trainprobe.record(run, steps=f"0-{STEPS - 1}", **options):
        torch.manual_seed(0)
        model = Net(dtype if dtype.itemsize == 1 else working).to(working)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)
        flip.follow(model)
        for flip.step in range(STEPS):
            ids = torch.randint(39, (2, 12))
            with flip:
                model(ids)[0].float().square().mean().backward()
                flip.written = {
                    tensor.data_ptr(): path.partition(".")[0]
                    for path, weight in model.named_parameters()
                    for tensor in (weight, *(own for own in optimizer.state.get(weight, {}).values() if own.dim()))
                }
                optimizer.step()
            flip.written = {}
            optimizer.zero_grad()
    return flip.places


def misses(folder, name, count, seed=0):
    """Of `count` flips, spread evenly over the phases, those that `--exact` does not place."""
    places, chooser, missed = record(folder / "bench", name), random.Random(seed), []
    phases = sorted({place.phase for place in places})
    for trial in range(count):
        place = chooser.choice([place for place in places if place.phase == phases[trial % len(phases)]])
        record(folder / f"target{trial}", name, place, chooser.getrandbits(32))
        result = trainprobe.compare(folder / "bench", folder / f"target{trial}", exact=True)
        found = result.origin and tuple(result.origin[key] for key in ("step", "phase", "module"))
        if found != (place.step, place.phase, place.module) or not result.findings[0].evidence["equal_inputs"]:
            missed.append((place, result.findings[:1]))
    return missed
