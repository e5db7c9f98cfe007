"""Small jobs for a leader and a follower. Each takes all its weights, data and draws from the global seed."""

import contextlib
import copy
import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainprobe
from tests.suite.kernels import OtherKernels

WORDS, WIDTH, HEADS, EXPERTS = 61, 32, 4, 8


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        plain = nn.Linear(inputs, outputs)
        self.weight, self.bias = nn.Parameter(plain.weight.detach().T.contiguous()), plain.bias

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o = o
        if o.fused:
            self.qkv = o.linear(WIDTH, 3 * WIDTH)
        else:
            self.q, self.k, self.v = (o.linear(WIDTH, WIDTH) for _ in range(3))
        self.out = o.linear(WIDTH, WIDTH)
        self.register_buffer("decay", o.theta ** -torch.linspace(0, 0.2, WIDTH // HEADS))

    def core(self, q, k, v):
        if self.o.sdpa:
            return F.scaled_dot_product_attention(q, k, v, dropout_p=self.o.rate * self.training, is_causal=True)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
        return F.dropout(scores.softmax(-1), self.o.rate, self.training) @ v

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.o.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        q = q * self.decay
        mixed = (
            checkpoint(self.core, q, k, v, use_reentrant=False) if self.o.recompute == "core" else self.core(q, k, v)
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.up, self.act, self.down = o.linear(WIDTH, 48), nn.GELU(), o.linear(48, WIDTH)
        self.drop = o.dropout(o.rate)

    def forward(self, x):
        return self.drop(self.down(self.act(self.up(x))))


class Experts(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o, self.router = o, nn.Linear(WIDTH, EXPERTS, bias=False)
        pairs = [(nn.Linear(WIDTH, 24, bias=False), nn.Linear(24, WIDTH, bias=False)) for _ in range(EXPERTS)]
        if o.stacked:
            self.up, self.down = (nn.Parameter(torch.stack([p[n].weight.detach() for p in pairs])) for n in (0, 1))
        else:
            self.experts = nn.ModuleList(nn.Sequential(up, nn.SiLU(), down) for up, down in pairs)

    def expert(self, number, x):
        return (
            F.linear(F.silu(F.linear(x, self.up[number])), self.down[number])
            if self.o.stacked
            else self.experts[number](x)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1).topk(2)
        total = torch.zeros_like(tokens)
        for number in range(EXPERTS):
            rows, places = torch.where(chosen == number)
            total = total.index_add(0, rows, self.expert(number, tokens[rows]) * shares[rows, places, None])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, o):
        super().__init__()
        parts = nn.LayerNorm(WIDTH), Attention(o), nn.LayerNorm(WIDTH), (Experts if o.experts else Mlp)(o)
        self.names = ("ln_1", "mixer", "ln_2", "ffn") if o.renamed else ("norm1", "attention", "norm2", "mlp")
        for name, part in zip(self.names, parts, strict=True):
            self.add_module(name, part)

    def forward(self, x):
        norm1, attention, norm2, mlp = map(self.get_submodule, self.names)
        x = x + attention(norm1(x))
        return x + mlp(norm2(x))


class Decoder(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.o, self.words = o, nn.Embedding(WORDS, WIDTH)
        self.add_module("blocks" if o.renamed else "layers", nn.ModuleList(Layer(o) for _ in range(o.layers)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        if o.tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens.ids if isinstance(tokens, types.SimpleNamespace) else tokens)
        for layer in self.blocks if self.o.renamed else self.layers:
            is_kept = self.o.recompute in (None, "core")
            x = layer(x) if is_kept else checkpoint(layer, x, use_reentrant=self.o.recompute == "reentrant")
        return self.head(self.norm(x))


def options(**changes):
    usual = {
        "linear": nn.Linear, "dropout": nn.Dropout, "rate": 0.1, "theta": 100.0, "layers": 2, "dtype": torch.float32,
        "lr": 1e-3, "parts": 1, "shift": 1,
    }  # fmt: skip
    off = "fused sdpa recompute experts stacked renamed tied ragged scale clip average teacher evaluates boxed change"
    usual |= {"each_step": None, "compiled": None}
    return types.SimpleNamespace(**dict.fromkeys(off.split()) | usual | changes)


def text_loss(model, o):
    tokens = torch.randint(2, WORDS, (4, int(torch.randint(12, 24, ())) if o.ragged else 16))
    labels = tokens.roll(-o.shift, 1)
    logits = model(types.SimpleNamespace(ids=tokens) if o.boxed else tokens).float()
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    if o.teacher:
        with torch.no_grad():
            taught = o.teacher(tokens).float().softmax(-1)
        loss = loss + F.kl_div(logits.log_softmax(-1), taught, reduction="batchmean")
    return loss


def decoder(o):
    model = Decoder(o).to(o.dtype)
    o.teacher = o.teacher and Decoder(o).eval().requires_grad_(False)
    return model, text_loss


def sliced(o):
    """Micro-batches are cut from one batch, and the model writes into them."""
    model, parts = Decoder(o), []
    model.register_forward_pre_hook(lambda _, given: given[0].clamp_(max=WORDS - 3))

    def loss(model, o):
        if not parts:
            batch = torch.randint(2, WORDS, (4, 16))
            parts.extend((batch, start) for start in (0, 2))
        batch, start = parts.pop()
        tokens = batch[start : start + 2]
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.reshape(-1))

    return model, loss


def policy(o):
    def loss(model, o):
        tokens = torch.randint(2, WORDS, (4, 4))
        with torch.no_grad():
            for _ in range(4):
                logits = model(tokens)[:, -1].float()
                logits = logits.masked_fill(logits < logits.topk(20).values[:, -1:], -math.inf)
                tokens = torch.tensor(torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1)], 1).tolist())
        rewards = (tokens % 3).float().mean(1)
        picked = model(tokens[:, :-1]).float().log_softmax(-1).gather(-1, tokens[:, 1:, None])
        return -(picked.sum((1, 2)) * (rewards - rewards.mean())).mean()

    return Decoder(o).to(o.dtype), loss


def convolutions(o):
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout2d(0.2))

    def loss(model, o):
        images = torch.rand(6, 3, 8, 8, generator=getattr(o, "data", None)) * getattr(o, "range", 1)
        return F.cross_entropy(model(images), torch.randint(5, (6,), generator=getattr(o, "data", None)))

    tail = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 32), nn.Dropout(0.3, inplace=True), nn.Linear(32, 5)
    return nn.Sequential(block(3), block(8), *tail), loss


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.body = nn.Embedding(50, 24), nn.Sequential(nn.Linear(24, 64), nn.SiLU(), nn.Linear(64, 24))

    def forward(self, x, t):
        return self.body(x + self.time(t))


def diffusion(o):
    images, kept = torch.rand(32, 24, generator=torch.Generator().manual_seed(0)), torch.linspace(0.99, 0.1, 50)

    def loss(model, o):
        noise, t = torch.randn_like(images), torch.randint(50, (32,))
        return F.mse_loss(model(kept[t, None].sqrt() * images + (1 - kept[t, None]).sqrt() * noise, t), noise)

    return Denoiser(), loss


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.first, self.draw, self.second = nn.Linear(16, 32), draw, nn.Linear(32, 16)

    def forward(self, x):
        return self.second(self.draw(self.first(x)))


def drawing(o):
    return Drawing(o.draw), lambda model, o: model(torch.randn(24, 16)).square().mean()


def numpy_mask(x):
    return x * torch.tensor(np.random.rand(*x.shape) > 0.3)


def recurrent(o):
    model, state = nn.LSTM(8, 16, 2, dropout=0.2), [None]

    def loss(model, o):
        outputs, last = model(torch.randn(6, 4, 8), state[0])
        state[0] = tuple(part.detach() for part in last)
        return outputs.square().mean()

    return model, loss


def encoder(o):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, lambda model, o: F.mse_loss(model(torch.randn(4, 10, 32)), torch.randn(4, 10, 32))


def train(path, seed, job=decoder, *, kernel=None, count=2, recording=None, **changes):
    """Returns the losses. A follower's kernels round differently."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    model, loss_of = job(o := options(**changes))
    if o.change:
        with torch.no_grad():
            o.change(model)
    average, losses = o.average and copy.deepcopy(model).requires_grad_(False), []
    scaler = torch.amp.GradScaler("cpu", init_scale=o.scale or 1.0, enabled=bool(o.scale))
    for module in {None: [], "model": [model], "layers": list(getattr(model, "layers", ()))}[o.compiled]:
        torch.compiler.reset()
        module.compile(backend="aot_eager")
    with contextlib.ExitStack() as stack:
        if recording is not None:
            stack.enter_context(trainprobe.record(path, **recording))
        if "follow" in (recording or ()) and not o.compiled:
            stack.enter_context(OtherKernels(model, kernel))
        for _ in range(4 * bool(o.evaluates)):
            with torch.no_grad():
                model(torch.randint(2, WORDS, (2, 9)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=o.lr)
        for _ in range(count):
            for _ in range(o.parts):
                with torch.autocast("cpu", torch.float16, enabled=bool(o.scale)):
                    loss = loss_of(model, o)
                scaler.scale(loss).backward()
                losses.append(loss.item())
            if o.clip:
                nn.utils.clip_grad_norm_(model.parameters(), o.clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True) if average else ():
                kept.data.mul_(0.9).add_(weight.data, alpha=0.1)
            if o.each_step:
                o.each_step(model)
    return losses


def follow(folder, both=None, leader=None, follower=None, *, seeds=(1, 2), steps="0-1", lead=True):
    """The comparison of a leader and its follower. The dicts are arguments of `train`."""
    both, bench = both or {}, folder / "bench"
    train(bench, seeds[0], recording={"lead": lead, "steps": steps}, **both | (leader or {}))
    train(folder / "target", seeds[1], recording={"follow": bench}, **both | (follower or {}))
    return trainprobe.compare(bench, folder / "target")
