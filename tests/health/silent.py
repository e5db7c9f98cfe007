"""Trainings that go wrong with no error and no spike, and the sound ones that look like them."""

import contextlib
import copy
import functools
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from tests.health.jobs import VOCABULARY, Decoder, adam, text


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]).float().flatten(0, 1), batch[1].flatten())


def plain_update(model, optimizer, loss):
    loss.backward()
    optimizer.step()


def train(
    steps=23, *, build=Decoder, optimizer=adam, batches=None, loss=loss_of, update=plain_update, rate=None, around=None
):
    """`rate` is a schedule's factor by step, and `around` gives a block around the whole loop."""
    torch.manual_seed(0)
    model = build()
    stepper = optimizer(model)
    schedule = rate and torch.optim.lr_scheduler.LambdaLR(stepper, rate)
    with around() if around else contextlib.nullcontext():
        for _, batch in zip(range(steps), batches() if batches else map(text, range(steps)), strict=False):
            update(model, stepper, loss(model, batch))
            model.zero_grad()
            if schedule:
                schedule.step()


def job(steps=23, **options):
    return functools.partial(train, steps, **options)


def made(optimizer, rate):
    return lambda model: optimizer(model.parameters(), rate)


class LosesOneUpdate(torch.optim.AdamW):
    """As with a kernel that writes into a copy of one weight. Its decay is still applied."""

    def step(self):
        weight = self.param_groups[0]["params"][5]
        before = weight.detach().clone()
        super().step()
        weight.data.copy_(before * (1 - 3e-3 * self.defaults["weight_decay"]))


class StopsUpdating(torch.optim.AdamW):
    def step(self):
        if max((state["step"] for state in self.state.values()), default=0) < 4:
            super().step()


def of_frozen_model(model):
    return torch.optim.AdamW(model.requires_grad_(False).parameters())


def with_free_factor(model, batch):
    return loss_of(model, batch) * torch.ones((), requires_grad=True)


def restoring(model, optimizer, loss):
    kept = model.head.weight.detach().clone()
    plain_update(model, optimizer, loss)
    model.head.weight.data.copy_(kept)


def second_optimizer_forgotten(model):
    model.head.optimizer = torch.optim.AdamW(model.head.parameters())
    return torch.optim.AdamW(weight for name, weight in model.named_parameters() if "head" not in name)


def frozen_head(model):
    rest = [weight for name, weight in model.named_parameters() if "head" not in name]
    return torch.optim.AdamW([{"params": rest}, {"params": model.head.parameters(), "lr": 0.0}], 3e-3)


def with_masters(*, copies_back):
    torch.manual_seed(0)
    model = Decoder().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(masters, 3e-3)
    for step in range(23):
        loss_of(model, text(step)).backward()
        for weight, master in zip(model.parameters(), masters, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        for weight, master in zip(model.parameters(), masters, strict=True) if copies_back else ():
            weight.data.copy_(master)


def head_first():
    torch.manual_seed(0)
    model = Decoder()
    optimizers = torch.optim.AdamW(model.head.parameters()), adam(model)
    for step in range(33):
        plain_update(model, optimizers[step > 25], loss_of(model, text(step)))
        model.zero_grad()


def in_epochs(sampler, sets_epoch=False, evaluates=False):
    """With `evaluates`, the training has plain batches, and the loader only serves its evaluations."""

    def batches():
        rows = [tuple(part[0] for part in text(number)) for number in range(40)]
        loader = data.DataLoader(rows, 4, sampler=sampler(rows))
        for epoch in range(3):
            if sets_epoch:
                loader.sampler.set_epoch(epoch)
            yield from [text(10 * epoch + place) for place, _ in enumerate(list(loader))] if evaluates else loader

    return batches


def sharded(rows):
    return data.DistributedSampler(rows, num_replicas=1, rank=0)


def resumed(template):
    from torch.distributed import checkpoint

    model = Decoder()
    optimizer = adam(model)
    for step in range(8):
        if step == 4:
            with tempfile.TemporaryDirectory() as folder:
                checkpoint.save({"optimizer": optimizer.state_dict()}, checkpoint_id=folder)
                old, optimizer = optimizer, adam(model)
                state = {"optimizer": template(old, optimizer).state_dict()}
                checkpoint.load(state, checkpoint_id=folder)
                optimizer.load_state_dict(state["optimizer"])
        plain_update(model, optimizer, loss_of(model, text(step)))
        model.zero_grad()


def policy_loss(model, batch):
    """Its value is a small penalty, which jumps once. Its gradient is the advantages'."""
    penalty = 7e-4 if torch.equal(batch[0], text(18)[0]) else 2e-4
    return (loss := loss_of(model, batch)) - loss.detach() + penalty


def converging():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(64, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(inputs), 2 * inputs[:, :1])).backward()
        return loss

    for _ in range(33):
        optimizer.step(closure)


class EveryFourth(torch.optim.AdamW):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls % 4 == 0:
            super().step()


def update_by_hand(model, optimizer, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad


def seeded(model, optimizer, loss):
    loss.backward(torch.tensor(65536.0))
    optimizer.step()


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.down, self.up = nn.Linear(layer.in_features, 4, bias=False), nn.Linear(4, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base_layer(x) + self.up(self.down(x))


def adapted():
    model = Decoder().requires_grad_(False)
    model.head = Adapted(model.head)
    return model


def base_model(model):
    torch.manual_seed(0)
    return Decoder()


def with_scaler(*actions, start=2.0**16):
    def run(**options):
        scaler = torch.amp.GradScaler("cpu", start)

        def update(model, optimizer, loss):
            scaler.scale(loss).backward()
            for action in actions:
                {
                    "unscale": lambda: scaler.unscale_(optimizer),
                    "divide": lambda: [weight.grad.div_(scaler.get_scale()) for weight in model.parameters()],
                    "clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
                    "clip, scaled": lambda: nn.utils.clip_grad_norm_(model.parameters(), scaler.get_scale()),
                    "bare step": optimizer.step,
                    "step": lambda: (scaler.step(optimizer), scaler.update()),
                }[action]()

        train(update=update, **options)

    return run


def by_hand(factor, divisor):
    def update(model, optimizer, loss):
        (loss * factor).backward()
        for weight in model.parameters():
            weight.grad /= divisor
        optimizer.step()

    return update


def summed(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")


def narrow_loss(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return loss_of(model, batch)


def half_loss(model, batch):
    with torch.autocast("cpu", torch.float16):
        return loss_of(model, batch)


def clearing(model, optimizer, loss):
    plain_update(model, optimizer, loss)
    torch.clear_autocast_cache()


def autocast(**options):
    return functools.partial(torch.autocast, "cpu", torch.bfloat16, **options)


def autocast_around_pairs_of_updates():
    model = Decoder()
    optimizer = adam(model)
    for pair in range(12):
        with autocast()():
            for step in range(2):
                plain_update(model, optimizer, loss_of(model, text(2 * pair + step)))
                optimizer.zero_grad()


class Rows(data.Dataset):
    """Without a `row_of` the index, it draws its rows from a generator that workers inherit."""

    def __init__(self, size, row_of=None):
        self.size, self.row_of, self.generator = size, row_of, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        seed = self.row_of(index) if self.row_of else int(self.generator.integers(1 << 30))
        return tuple(part[0] for part in text(seed, rows=1))


class Stream(data.IterableDataset):
    def __init__(self, seeds):
        self.seeds = seeds

    def __iter__(self):
        return map(text, self.seeds)


def epochs(dataset, batch_size=8, **options):
    def batches():
        context = {"multiprocessing_context": "fork"} if options.get("num_workers") else {}
        loader = data.DataLoader(dataset, batch_size, **context, **options)
        while True:
            yield from loader

    return batches


@torch.no_grad()
def generate(model, tokens):
    for _ in range(4):
        tokens = torch.cat([tokens, torch.multinomial(model(tokens)[:, -1].float().softmax(-1), 1)], 1)
    return tokens


def with_copy(steps=23, *, every=None, generates=True, left_out=None, make=copy.deepcopy, period=1, build=Decoder):
    """A second model generates the batch, or only scores it. It gets the trained weights `every` so many steps."""

    def run():
        torch.manual_seed(0)
        model = build()
        other, optimizer = make(model).requires_grad_(False), adam(model)
        for step in range(steps):
            if every and step % every == 0:
                other.load_state_dict({k: v for k, v in model.state_dict().items() if k != left_out}, strict=False)
            if step % period == 0:
                tokens = generate(other if generates else model, text(step)[0][:, :6])
            with torch.no_grad():
                for row in tokens.split(1):
                    other(row)
            plain_update(model, optimizer, loss_of(model, (tokens, (tokens + 1) % VOCABULARY)))
            optimizer.zero_grad()

    return run


STAYS, SCALE, ZERO = "weight-never-moves", "gradient-scale", "learning-rate-zero"
REPEATS, CAST, ROLLOUT = "repeated-batches", "stale-autocast", "rollout-not-updated"
# The first error's code and module, and the job.
FAULTS = {
    "only the decay is applied": (STAYS, "blocks.0.query", job(optimizer=made(LosesOneUpdate, 3e-3))),
    "a bfloat16 matrix stays": (
        STAYS, "blocks.0.query", job(build=lambda: Decoder().bfloat16(), optimizer=made(LosesOneUpdate, 3e-3)),
    ),
    "master weights are not copied back": (STAYS, None, functools.partial(with_masters, copies_back=False)),
    "restored after each step": (STAYS, "head", job(update=restoring)),
    "second optimizer forgotten": (STAYS, "head", job(optimizer=second_optimizer_forgotten)),
    "no step at all": (STAYS, None, job(update=lambda model, optimizer, loss: loss.backward())),
    "the scaler is passed by": (SCALE, None, with_scaler("bare step")),
    "clipped before unscaling": (SCALE, None, with_scaler("clip", "step")),
    "unscaled twice": (SCALE, None, with_scaler("divide", "step")),
    "scaled by hand, never unscaled": (SCALE, None, job(update=by_hand(4096.0, 1))),
    "unscaled by hand, never scaled": (SCALE, None, job(update=by_hand(1, 65536))),
    "the scale is the seed of the backward pass": (SCALE, None, job(update=seeded)),
    "schedule ends early": (ZERO, None, job(rate=lambda step: max(0, 1 - step / 11))),
    "a cosine climbs back": (ZERO, None, job(rate=lambda step: (1 + np.cos(np.pi * step / 12)) / 2)),
    "a cosine turns between two steps": (ZERO, None, job(rate=lambda step: (1 + np.cos(np.pi * step / 14.3)) / 2)),
    "all updates stop": (STAYS, "embed", job(33, optimizer=made(StopsUpdating, 3e-3))),
    "the optimizer has only frozen weights": (STAYS, None, job(optimizer=of_frozen_model, loss=with_free_factor)),
    "set_epoch is never called": ("same-order", None, job(batches=in_epochs(sharded))),
    "a resume loads into an empty state": (
        "optimizer-state-not-loaded", None, functools.partial(resumed, lambda old, new: new),
    ),
    "warm-up never advances": (ZERO, None, job(rate=lambda step: 0)),
    "workers share a seed": (REPEATS, None, job(batches=epochs(Rows(128), num_workers=2))),
    "workers read the whole stream": (REPEATS, None, job(batches=epochs(Stream(range(30)), None, num_workers=2))),
    "autocast around the loop": (CAST, "blocks.0.query", job(around=autocast())),
    "autocast(False) around the loop": (CAST, "blocks.0.query", job(loss=narrow_loss, around=autocast(enabled=False))),
    "autocast around two updates": (CAST, "blocks.0.query", autocast_around_pairs_of_updates),
    "rollout copy never updated": (ROLLOUT, "model2.embed", with_copy()),
    "it generates between the samples": (ROLLOUT, "model2.embed", with_copy(30, period=7)),
    "adapters are never merged into the copy": (ROLLOUT, "model2.head", with_copy(build=adapted, make=base_model)),
    "one weight is not copied": (ROLLOUT, "model2.head", with_copy(every=1, left_out="head.weight")),
}  # fmt: skip
HEALTHY = {
    "a group with no learning rate": job(optimizer=frozen_head),
    "warm-up from zero, decay to zero": job(rate=lambda step: min(step / 8, (22 - step) / 14)),
    "updates below float32's spacing": job(optimizer=made(torch.optim.SGD, 1e-9)),
    "Adam with a large epsilon": job(optimizer=lambda model: torch.optim.Adam(model.parameters(), 1e-5, eps=1.0)),
    "master weights": functools.partial(with_masters, copies_back=True),
    "the head is trained first": head_first,
    "a cosine restarts": job(rate=lambda step: (1 + np.cos(np.pi * (step % 11) / 10)) / 2),
    "a triangular cycle from zero": job(rate=lambda step: abs(step - 11) / 11),
    "set_epoch is called": job(batches=in_epochs(sharded, sets_epoch=True)),
    "epochs that are not shuffled": job(batches=in_epochs(data.SequentialSampler)),
    "an evaluation keeps its order": job(batches=in_epochs(sharded, evaluates=True)),
    "a resume loads into a full state": functools.partial(resumed, lambda old, new: old),
    "a policy gradient has a loss near 0": job(loss=policy_loss),
    "L-BFGS converges": converging,
    "an optimizer that applies every fourth step": job(optimizer=made(EveryFourth, 1e-3)),
    "updates by hand": job(update=update_by_hand),
    "adapters that begin at zero": job(build=adapted),
    "bfloat16 scales at 1": job(build=lambda: Decoder().bfloat16(), optimizer=made(torch.optim.AdamW, 1e-3)),
    "scaler": with_scaler("unscale", "clip", "step"),
    "scaler that begins too high": functools.partial(with_scaler("step", start=2.0**30), loss=half_loss),
    "scaler and a fused optimizer": functools.partial(
        with_scaler("step"), optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True)
    ),
    "scaler, clipped at a scaled threshold": with_scaler("clip, scaled", "step"),
    "scaler, unscaled by hand": with_scaler("divide", "bare step"),
    "scaled and unscaled by hand": job(update=by_hand(4096.0, 4096)),
    "summed loss": job(loss=summed),
    "summed loss, gradients divided by the tokens": job(
        loss=summed, batches=lambda: (text(step, 86) for step in range(23)), update=by_hand(1, 1024)
    ),
    "loss times the batch size": job(update=by_hand(256.0, 1)),
    "one batch on purpose": job(batches=epochs(Rows(400, lambda index: index % 8))),
    "a small data set": job(batches=epochs(Rows(24, int))),
    "a small data set, cycled in one epoch": job(batches=epochs(Rows(400, lambda index: index % 24))),
    "the sampler repeats each batch": job(
        batches=epochs(Rows(400, int), sampler=[8 * (place // 24) + place % 8 for place in range(400)], num_workers=2)
    ),
    "a stream repeats each batch": job(batches=epochs(Stream([seed // 3 for seed in range(30)]), None)),
    "autocast around each pass": job(loss=narrow_loss),
    "autocast around the loop, with no cache": job(around=autocast(cache_enabled=False)),
    "autocast around the loop, cache cleared": job(around=autocast(), update=clearing),
    "rollout copy in bfloat16, updated": with_copy(every=4, make=lambda model: copy.deepcopy(model).bfloat16()),
    "rollout copy, updated late": with_copy(33, every=25),
    "updated before each rare generation": with_copy(45, every=22, period=22),
    "frozen reference": with_copy(generates=False),
    "a teacher that generates": with_copy(make=lambda model: Decoder()),
}  # fmt: skip
