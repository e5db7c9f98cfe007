"""A small decoder and its training loop. Each named option is one mistake, or one legitimate way to write it."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, LENGTH = 61, 32, 4, 20


def rotated(x, positions):
    angles = positions[:, None, :, None] * 100.0 ** -torch.linspace(0, 1, x.shape[-1] // 2)
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Attention(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.qkv, self.out = options, nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, allowed, positions, past):
        has = self.options.__contains__
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotated(own, positions).to(v.dtype) for own in (q, k))
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        present = (k, v.roll(1, 2)) if has("cache-misaligned") else (k, v)
        if has("mask-lost"):
            allowed = allowed | allowed.transpose(-1, -2) if past is None else allowed
        if has("mask-off-by-one"):
            allowed = allowed | allowed.roll(1, -1)
        if has("cache-causal-flag") and past is not None:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif has("eager"):
            scores = (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])).masked_fill(~allowed, -math.inf)
            mixed = F.dropout(scores.float().softmax(-1).to(v.dtype), 0.1, self.training and has("dropout")) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, allowed)
        merged = mixed.reshape(x.shape) if has("view-for-transpose") else mixed.transpose(1, 2).flatten(2)
        return self.out(merged), present


class Convolution(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.weight = options, nn.Parameter(torch.randn(3, WIDTH) / 2)

    def forward(self, x, documents):
        result = 0
        for back, weight in enumerate(self.weight, -1 if "convolution-centred" in self.options else 0):
            is_inside = (torch.arange(x.shape[1]) >= back) & (documents == documents.roll(back, 1))
            is_inside = torch.arange(x.shape[1])[None] >= back if "convolution-leaks" in self.options else is_inside
            result = result + x.roll(back, 1) * weight * is_inside[..., None]
        return result


class Experts(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.router = options, nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("balance", torch.zeros(4), persistent="balance-not-saved" not in options)

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat).float().softmax(-1)
        chosen = (scores + self.balance).topk(2).indices
        if self.training:
            self.balance += 0.1 * (0.25 - chosen.flatten().bincount(minlength=4) / chosen.numel()).sign()
        result = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(1).nonzero()[:, 0]
            rows = rows[: len(flat) // 2] if "limited-experts" in self.options else rows
            made = F.dropout(expert(flat[rows]), 0.1, self.training and "dropout" in self.options)
            made = made * scores[rows, number, None].to(x.dtype)
            result = result.index_add(0, rows.flip(0) if "wrong-permutation" in self.options else rows, made)
        return result.view_as(x)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, options):
        ctx.options = options
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, gradient):
        gate, up = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        slope = sigmoid if "term-missing" in ctx.options else sigmoid * (1 + gate * (1 - sigmoid))
        for_up = None if "gradient-dropped" in ctx.options else gradient * F.silu(gate)
        if "backward-races" in ctx.options:
            slope = slope * (1 + unrepeatable())
        return gradient * up * slope * (1.05 if "gradient-scaled" in ctx.options else 1), for_up, None


def straight_through(function, backward=lambda gradient: gradient):
    class Estimator(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: function(x))

    Estimator.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return Estimator.apply


ESTIMATORS = {
    "sign": straight_through(torch.sign),
    "rounding": straight_through(lambda x: (x * 8).round() / 8, lambda gradient: gradient.clamp(-3, 3)),
    "clipping": straight_through(lambda x: x.clamp(-0.5, 0.5)),
    "reversal": straight_through(torch.clone, lambda gradient: -0.3 * gradient),
}
_calls = [0]


def unrepeatable():
    _calls[0] += 1
    return 0.5 * math.sin(_calls[0])


class Mlp(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options, self.up, self.down = options, nn.Linear(WIDTH, 96), nn.Linear(48, WIDTH)
        self.drop = nn.Dropout(0.1 * ("dropout" in options))

    def forward(self, x):
        has = self.options.__contains__
        gate, up = self.up(x).chunk(2, -1)
        hidden = Gate.apply(gate, up, self.options) if has("fused") else F.silu(gate) * up
        for name in ESTIMATORS.keys() & self.options:
            hidden = ESTIMATORS[name](hidden)
        if has("races"):
            hidden = hidden + unrepeatable()
        if has("unwritten") or has("written"):
            buffer = torch.empty_like(hidden)
            buffer[..., has("unwritten") :] = hidden[..., has("unwritten") :]
            hidden = buffer.nan_to_num(1e4, 0, 0).clamp(-1e4, 1e4)
        if has("mean-over-batch"):
            hidden = hidden - hidden.mean(0)
        if has("stochastic-depth") and self.training:
            hidden = hidden * (torch.rand(len(x), 1, 1) > 0.2)
        return self.drop(self.down(hidden))


class Block(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(options)
        self.convolution = Convolution(options) if "convolution" in options else None
        self.mlp = Experts(options) if "experts" in options else Mlp(options)

    def forward(self, x, allowed, positions, documents, past):
        mixed, present = self.attention(self.norm(x), allowed, positions, past)
        x = x + mixed
        x = x if self.convolution is None else x + self.convolution(x, documents)
        return x + self.mlp(self.norm(x)), present


class Decoder(nn.Module):
    """The options in `LAST_BLOCK` go to the second block alone."""

    LAST_BLOCK = frozenset(
        "mask-lost mask-off-by-one view-for-transpose cache-causal-flag cache-misaligned convolution-centred "
        "convolution-leaks wrong-permutation races unwritten mean-over-batch backward-races".split()
    )

    def __init__(self, options):
        super().__init__()
        self.options = options
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList([Block(options - self.LAST_BLOCK), Block(options)])
        self.head, self.further = nn.Linear(WIDTH, VOCABULARY, bias=False), nn.Linear(2 * WIDTH, WIDTH)
        if "tied" in options:
            self.head.weight = self.embed.weight
        if "tie-lost" in options:
            self.head.weight = nn.Parameter(self.embed.weight.detach().clone())

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=False):
        has, count = self.options.__contains__, input_ids.shape[1]
        seen = past_key_values[0][0].shape[2] if past_key_values else 0
        counted = (torch.arange(count) + (0 if has("cache-positions") else seen)).expand_as(input_ids)
        positions = counted if position_ids is None else position_ids
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        documents = ((positions == 0) & (real == 1)).cumsum(1)
        allowed = torch.ones(count, seen + count, dtype=torch.bool).tril(seen)[None, None]
        if has("encoder"):
            allowed = torch.ones_like(allowed)
        if has("prefix"):
            allowed = allowed | (torch.arange(seen + count) < 8)
        if not (seen or has("documents-ignored") or position_ids is None):
            allowed = allowed & (documents[:, None, :, None] == documents[:, None, None, :])
        if not (seen or has("padding-ignored")):
            allowed = allowed & (real[:, None, None, :] == 1) | torch.eye(count, dtype=torch.bool)
        by_row = torch.arange(len(input_ids))[:, None].expand_as(input_ids)
        x = self.embed(input_ids) + self.place(
            by_row if has("placed-by-row") else counted if has("positions-ignored") else positions
        )
        presents = []
        for number, block in enumerate(self.blocks):
            given = x, allowed, positions, documents, past_key_values and past_key_values[number]
            if has("checkpoint") and self.training:
                x, present = checkpoint(block, *given, use_reentrant=False, preserve_rng_state=not has("redrawn"))
            else:
                x, present = block(*given)
            presents.append(present)
        result = {"logits": self.head(x)}
        if has("multi-token") and self.training:
            result["further"] = self.head(self.further(torch.cat([x, self.embed(input_ids.roll(-1, 1))], -1)))
        return result | {"past_key_values": presents} if use_cache and not has("convolution") else result


def batch(options, number):
    """The model's inputs, and which tokens are real."""
    generator = torch.Generator().manual_seed(number)
    tokens = torch.randint(1, VOCABULARY, (3, LENGTH), generator=generator, device="cpu").to(torch.empty(0).device)
    lengths = torch.tensor([LENGTH, 7 + 6 * (number % 2), 11 + 5 * (number % 2)])
    real = torch.arange(LENGTH) < (lengths[:, None] if {"right", "left"} & options else LENGTH)
    real = real.expand(3, -1).flip(1) if "left" in options else real.expand(3, -1)
    if "ends-with-padding-token" in options:
        tokens = tokens * (torch.arange(LENGTH) < lengths[:, None] - 1)
    inputs = {"input_ids": tokens * real, "attention_mask": real.long()}
    if "packed" in options:
        inputs["position_ids"] = torch.cat([torch.arange(length) for length in (6, 9, 5)]).expand(3, -1)
    if "left" in options:
        inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)
    return inputs, real


def loss_sum(model, options, inputs, real):
    """And how many tokens it counts."""
    result, tokens = model(**inputs), inputs["input_ids"]
    shift = 0 if "not-shifted" in options else 2 if "shifted-twice" in options else 1
    counted = (torch.arange(LENGTH) < LENGTH - shift) & (real & real.roll(-shift, 1) | ("counts-padding" in options))
    counted = counted & (torch.arange(LENGTH) >= 7) if "prefix" in options else counted
    counted = counted & (tokens.roll(-1, 1) != 0) if "masked-by-token" in options else counted
    targets = (tokens * 7 + 3) % VOCABULARY if {"encoder", "other-targets"} & options else tokens.roll(-shift, 1)
    logits = result["logits"].float()
    if "gathered" in options:
        total = -(logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0] * counted).sum()
    else:
        labels, smoothing = targets.masked_fill(~counted, -100), 0.1 * ("smoothed" in options)
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=smoothing)
    if "further" in result:
        further = result["further"][:, :-2].flatten(0, 1).float()
        total = total + 0.3 * F.cross_entropy(further, tokens[:, 2:].flatten(), reduction="sum")
    return total, counted.sum()


def train(words, dtype=torch.float32, wrap=lambda model: model, first_batch=0, saves_to=None):
    options = frozenset(words.split())
    torch.manual_seed(0)
    model = Decoder(options).to(dtype)
    model = wrap(torch.compile(model, backend="aot_eager") if "compiled" in options else model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for step in range(3):
        parts = [batch(options, first_batch + 2 * step + part) for part in range(1 + ("accumulated" in options))]
        whole = sum((real & real.roll(-1, 1))[:, :-1].sum() for _, real in parts)
        for inputs, real in parts:
            with torch.autocast("cpu", enabled="autocast" in options):
                total, count = loss_sum(model, options, inputs, real)
            (total / (count * len(parts) if "mean-of-means" in options else whole)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if saves_to:
            torch.save(optimizer.state_dict(), saves_to)
