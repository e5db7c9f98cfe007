"""Small trainings that leak, waste memory or are healthy. Each case returns what the loop does in a step."""

import collections
import functools
import gc
import queue
import random
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 128
KEPT = []


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        wide = self.up(self.norm(x))  # planted: hook
        return x + self.down(nn.functional.gelu(wide))


class Model(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.layers, self.recomputes = nn.ModuleList(Layer() for _ in range(4)), recomputes

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return x


class Job:
    def __init__(self, rows=256, **options):
        torch.manual_seed(0)
        self.model, self.rows = Model(**options), rows
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def loss(self, rows=None):
        return self.model(torch.randn(rows or self.rows, WIDTH)).square().mean()

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def step(self, number=0):
        return self.update(self.loss())


def train(case, steps=12):
    job = Job()
    step = globals()[case](job)
    try:
        return [step(number) for number in range(steps)]
    finally:
        KEPT.clear()
        gc.enable()


def loss_with_graph(job):
    validation = []

    def step(number):
        validation.append(job.model(torch.randn(32, WIDTH)).abs().mean())  # planted: loss_with_graph
        return job.step()

    return step


def summed_loss(job):
    job.total = 0

    def step(number):
        job.total = job.total + job.loss(32)  # planted: summed_loss
        return job.step()

    return step


def hook(job):
    seen = []
    job.model.layers[2].up.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    return job.step


def repeated_hook(job):
    def step(number):
        mask = torch.ones(4 * WIDTH, WIDTH)  # planted: repeated_hook
        job.model.layers[0].up.weight.register_hook(lambda gradient: gradient * mask)
        return job.step()

    return step


def cache(job):
    @functools.cache
    def table(length):
        return torch.zeros(length, WIDTH)  # planted: cache

    return lambda number: job.update(job.loss() + table(200 + number).sum())


def global_list(job):
    def step(number):
        KEPT.append({"weights": job.model.layers[0].up.weight.detach().clone()})  # planted: global_list
        return job.step()

    return step


def joined(job):
    job.history = torch.zeros(0, WIDTH)

    def step(number):
        job.history = torch.cat([job.history, torch.ones(64, WIDTH)])  # planted: joined
        return job.step()

    return step


def now_and_then(job):
    def step(number):
        if number % 3 == 0:
            KEPT.append(torch.ones(256, WIDTH))  # planted: now_and_then
        return job.step()

    return step


class Meter:
    def __init__(self):
        self.values = torch.zeros(1024, WIDTH)  # planted: cycle, uncollected_cycle
        self.callback = self.report

    def report(self):
        return self.values.sum()


def cycle(job):
    def step(number):
        Meter().callback()
        loss = job.step()
        gc.collect(1)
        return loss

    return step


def uncollected_cycle(job):
    gc.disable()  # as large jobs do

    def step(number):
        Meter().callback()
        return job.step()

    return step


def running_total(job):
    job.total = torch.zeros(())

    def step(number):
        loss = job.loss()
        value = job.update(loss)
        job.total += loss  # planted: running_total
        return value

    return step


def endless_queue(job):
    recent = collections.deque(maxlen=10**6)

    def step(number):
        recent.append(torch.ones(256, WIDTH))  # planted: endless_queue
        return job.step()

    return step


def list_in_a_queue(job):
    recent = collections.deque([[]], maxlen=2)

    def step(number):
        recent[-1].append(torch.ones(256, WIDTH))  # planted: list_in_a_queue
        return job.step()

    return step


LEAKS = {  # the finding's code, and a part of its message
    "loss_with_graph": ("leak", "validation[...]"),
    "summed_loss": ("leak", "job.total"),
    "hook": ("leak", "<closure of <lambda>>[...]"),
    "repeated_hook": ("leak", "._backward_hooks[...].<closure of <lambda>>"),
    "cache": ("leak", "table.<_lru_cache_wrapper>[...]"),
    "global_list": ("leak", "KEPT[...]['weights'], a global of leaky.py"),
    "joined": ("leak", "job.history"),
    "now_and_then": ("leak", "KEPT[...]"),
    "cycle": ("reference-cycle", "reference cycle"),
    "uncollected_cycle": ("leak", "reference cycle"),
    "running_total": ("growing-graph", "graph"),
    "endless_queue": ("leak", "(at most 1000000 items)"),
    "list_in_a_queue": ("leak", "recent[...][...], "),
}


def plain(job):
    return job.step


def bounded_cache(job):
    table = functools.lru_cache(maxsize=8)(lambda length: torch.zeros(256, WIDTH))
    return lambda number: job.update(job.loss() + table(number).sum())


def filled_cache(job):
    table = functools.cache(lambda length: torch.zeros(256, WIDTH))
    return lambda number: job.update(job.loss() + table(number % 8).sum())


def filling_cache(job):
    table = functools.lru_cache(maxsize=64)(lambda length: torch.zeros(256, WIDTH))
    return lambda number: job.update(job.loss() + table(number).sum())


def filling_queue(job):
    job.recent = collections.deque(maxlen=50)

    def step(number):
        job.recent.append({"keys": torch.ones(256, WIDTH), "step": number})
        return job.step()

    return step


def cache_by_length(job):
    tables, draws = {}, random.Random(0)

    def step(number):
        for length in (draws.randrange(60) for _ in range(12)):
            if length not in tables:
                tables[length] = torch.zeros(16 + length // 4, WIDTH)
        return job.step()

    return step


def list_of_losses(job):
    def step(number):
        KEPT.append((loss := job.loss()).detach())
        return job.update(loss)

    return step


def growing_batches(job):
    def step(number):
        job.batch = torch.randn(64 + 32 * number, WIDTH)
        return job.update(job.model(job.batch).square().mean())

    return step


def emptied_list(job):
    def step(number):
        KEPT[:] = [*(KEPT if number % 6 else []), torch.ones(64, WIDTH)]
        return job.step()

    return step


def accumulation(job):
    def step(number):
        job.loss().backward()
        return job.step()

    return step


def freed_by_a_thread(job):
    outbox = queue.Queue()

    def consume():
        while outbox.get() is not None:
            outbox.task_done()

    threading.Thread(target=consume, daemon=True).start()

    def step(number):
        outbox.put(torch.ones(256, WIDTH))
        outbox.join()
        return job.step()

    return step


HEALTHY = (
    "plain",
    "bounded_cache",
    "filled_cache",
    "filling_cache",
    "filling_queue",
    "cache_by_length",
    "list_of_losses",
    "growing_batches",
    "emptied_list",
    "accumulation",
    "freed_by_a_thread",
)


def freed_late(job):
    def step(number):
        noise = torch.randn(8192, WIDTH)  # planted: freed_late
        return job.update(noise.mean() + job.loss())

    return step


def allocated_early(job):
    def step(number):
        scratch = torch.empty(8192, WIDTH)  # planted: allocated_early
        (loss := job.loss()).backward()
        scratch.zero_()
        del scratch
        job.optimizer.step()
        job.optimizer.zero_grad()
        return loss.item()

    return step


def left_idle(job):
    job.samples = torch.randn(8192, WIDTH)  # planted: left_idle
    return job.step


def stale_gradients(job):
    def step(number):
        loss = job.loss()
        job.optimizer.zero_grad()
        return _keep_gradients(job, loss)

    return step


def _keep_gradients(job, loss):
    loss.backward()
    job.optimizer.step()
    return loss.item()


def planted_line(case):
    with open(__file__) as file:
        marks = {number: line.rstrip().partition("# planted: ")[2].split(", ") for number, line in enumerate(file, 1)}
    return next(number for number, cases in marks.items() if case in cases)
