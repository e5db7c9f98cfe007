"""Jobs in the form of `cases.py` on a model that owes nothing to transformers, and with adapters."""

from functools import partial

import torch
from torch import nn

from tests.by_token import jobs
from tests.by_token.cases import changed, eager, hooked
from tests.by_token.jobs import VOCABULARY, Job, continuous, experts, generate, model_of


class Mixture(nn.Module):
    """Each expert is a module, and gets only its own tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.noise = nn.Linear(48, 4), 0
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 48)) for _ in range(4))

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat).float().softmax(-1)
        weights, chosen = (scores + self.noise * torch.rand_like(scores) if self.noise else scores).topk(2)
        total = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            place, rows = torch.where(number == chosen.T)
            total = total.index_add(0, rows, expert(flat[rows]) * weights[rows, place, None].to(x.dtype))
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, has_experts):
        super().__init__()
        self.ln1, self.ln2, self.qkv, self.proj = (
            nn.LayerNorm(48),
            nn.LayerNorm(48),
            nn.Linear(48, 144),
            nn.Linear(48, 48),
        )
        self.ff = Mixture() if has_experts else nn.Sequential(nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, 48))
        self.stored, self.lag = None, 0

    def forward(self, x, start):
        query, *pair = self.qkv(self.ln1(x)).unflatten(-1, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        pair = torch.stack(pair)
        if start is not None:
            self.stored = pair = torch.cat([self.stored[:, :, :, : start - self.lag], pair], 3) if start else pair
        mixed = nn.functional.scaled_dot_product_attention(query, *pair, is_causal=not start)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.ff(self.ln2(x))


class Small(nn.Module):
    """It keeps its cache to itself."""

    def __init__(self, has_experts=False):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.wpe = nn.Embedding(VOCABULARY, 48), nn.Embedding(512, 48)
        self.h, self.head = nn.ModuleList(Layer(has_experts) for _ in range(2)), nn.Linear(48, VOCABULARY)

    def forward(self, idx, start_pos=None):
        x = self.wte(idx) + self.wpe(torch.arange(idx.shape[1]) + (start_pos or 0))
        for layer in self.h:
            x = layer(x, start_pos)
        return self.head(x if torch.is_grad_enabled() else x[:, [-1]]), None


@torch.no_grad()
def decode(model, prompts, has_cache=True, temperature=1.0):
    ids = torch.tensor([own[:5] for own in prompts])
    for turn in range(12):
        start = turn and ids.shape[1] - 1
        logits, _ = model(ids[:, start:], start) if has_cache else model(ids)
        ids = torch.cat([ids, torch.multinomial((logits[:, -1].float() / temperature).softmax(-1), 1)], 1)
    return ids.tolist()


def score(model, sequences):
    ids = torch.tensor(sequences)
    return ids, model(ids[:, :-1])[0].index_select(1, torch.arange(ids.shape[1]).clamp(max=ids.shape[1] - 2))


def small(dtype, has_experts=False, generate=decode, **options):
    return Job(Small(has_experts).to(dtype), generate, score, **options)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = (
            base.requires_grad_(False),
            nn.Linear(base.in_features, 4, False, dtype=base.weight.dtype),
        )
        self.up = nn.Linear(4, base.out_features, False, dtype=base.weight.dtype)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(dtype, share):
    """The engine has that share of the adapters merged into its weights."""
    model = model_of(dtype=dtype)
    for layer in model.model.layers:
        layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)

    def merge(engine):
        for attention in (layer.self_attn for layer in engine.model.layers):
            own, attention.v_proj = attention.v_proj, attention.v_proj.base
            own.base.weight += share * own.up.weight.detach() @ own.down.weight.detach()
        return engine

    return Job(model, engine=merge)


def head_in_float32(model):
    model.lm_head.float().register_forward_pre_hook(lambda _, args: (args[0].float(),))
    return model


def one_step_behind(dtype):
    """Each step trains on what the step before it generated."""
    queue = []

    def late(model, prompts):
        queue.append(generate(model, prompts))
        return queue[max(0, len(queue) - 2)]

    return Job(model_of(dtype=dtype), late, steps=3)


def trained_with_a_cast(model, sequences):
    with model.model.layers[0].mlp.register_forward_hook(lambda _, args, own: own.bfloat16().float()):
        return jobs.packed(model, sequences)


def one_request(_, result):
    """A kernel that is wrong for the third row of a decoding batch."""
    return result * torch.tensor([1, 1, 0.7, 1], dtype=result.dtype)[:, None, None] if result.shape[1] == 1 else result


def long_prompts(step):
    return jobs.prompts_of(step, (300, 420, 380, 77))


HEALTHY = {
    "own cache": lambda dtype: small(dtype, steps=2),
    "own loop": lambda dtype: small(dtype, generate=partial(decode, has_cache=False, temperature=0.5), temperature=0.5),
    "expert modules": lambda dtype: small(dtype, True, steps=2),
    "merged adapters": lambda dtype: adapted(dtype, 1),
    "head in float32": lambda dtype: Job(model_of(dtype=dtype), engine=head_in_float32),
    "one step behind": one_step_behind,
    "long prompts": lambda dtype: Job(
        model_of(dtype=dtype, layers=3), score=jobs.packed, engine=eager, prompts=long_prompts
    ),
    "temperature in a tensor": lambda dtype: Job(
        model_of(dtype=dtype), partial(continuous, temperature=1.3), temperature=torch.tensor(1.3)
    ),
}

FAULTS = {
    "cache loses a token": (lambda dtype: small(dtype, engine=changed("h.1", lag=1)), "wrong-result", "h.1"),
    "noisy router": (
        lambda dtype: small(dtype, True, engine=changed("h.0.ff", noise=0.2)),
        "routing-differs",
        "h.0.ff",
    ),
    "own temperature": (lambda dtype: small(dtype, generate=partial(decode, temperature=0.9)), "sampling-differs", ""),
    "min-p": (lambda dtype: Job(model_of(dtype=dtype), partial(generate, min_p=0.1)), "sampling-differs", ""),
    "adapters not merged": (
        lambda dtype: adapted(dtype, 0),
        "weights-unsynchronised",
        "model.layers.0.self_attn.v_proj",
    ),
    "cast in training": (
        lambda dtype: Job(model_of(), score=trained_with_a_cast),
        "lower-precision",
        "model.layers.0.mlp",
    ),
    "one request": (
        lambda dtype: Job(
            model_of(dtype=dtype), engine=lambda own: hooked("model.layers.1.mlp", one_request)(eager(own))
        ),
        "wrong-result",
        "model.layers.1.mlp",
    ),
    "weights of experts not normalised": (
        lambda dtype: Job(
            experts(dtype, norm_topk_prob=True), engine=changed("model.layers.0.mlp.gate", norm_topk_prob=False)
        ),
        "routing-differs",
        "model.layers.0.mlp.gate",
    ),
    "window of a long prompt": (
        lambda dtype: Job(
            model_of("mistral", dtype, sliding_window=4096),
            engine=lambda own: setattr(own.config, "sliding_window", 256) or own,
            prompts=long_prompts,
        ),
        "wrong-result",
        "model.layers.0.self_attn",
    ),
}
