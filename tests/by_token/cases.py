"""Healthy jobs, and jobs with one planted mismatch. Each is a function of the dtype that gives a `Job`."""

from functools import partial

import torch

from tests.by_token import engine, jobs
from tests.by_token.jobs import Job, continuous, experts, generate, left_padded, model_of, packed

ATTENTION = "model.layers.1.self_attn"


def changed(path, **attributes):
    """For `Job.engine`: sets attributes of one module."""

    def change(model):
        for name, value in attributes.items():
            setattr(model.get_submodule(path), name, value)
        return model

    return change


def hooked(path, function):
    """For `Job.engine`: the function gets one module's arguments and its result, and gives the result."""

    def change(model):
        model.get_submodule(path).register_forward_hook(lambda _, args, result: function(args, result))
        return model

    return change


def eager(model):
    model.set_attn_implementation("eager")
    return model


def served(dtype, change=lambda own: own, **options):
    options = {"synchronise": engine.load} | options
    return Job(model_of(dtype=dtype), engine.serve, engine=lambda model: change(engine.Engine(model)), **options)


def late_positions(model):
    """Decoding counts the padding too."""

    def shift(_, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1:
            kwargs["position_ids"] = kwargs["position_ids"] + 3

    model.register_forward_pre_hook(shift, with_kwargs=True)
    return model


def without_mask(model, sequences):
    ids, _ = jobs.padded(sequences, "left")
    return ids, model(ids, use_cache=False).logits


def leaking(model, sequences):
    return packed(model, sequences, attention_mask=torch.ones(1, sum(map(len, sequences)), dtype=torch.long))


def biased_router(model):
    """It chooses by a score with a bias that only the engine has."""
    router = model.model.layers[1].mlp.gate

    def forward(hidden):
        logits = torch.nn.functional.linear(hidden.reshape(-1, router.hidden_dim), router.weight)
        scores = logits.float().softmax(-1)
        chosen = (scores + 0.3 * (torch.arange(router.num_experts) == 3)).topk(router.top_k).indices
        return logits, scores.gather(-1, chosen).to(logits.dtype), chosen

    router.forward = forward
    return model


def gpt2(dtype, **settings):
    return model_of("gpt2", dtype, **{"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0} | settings)


HEALTHY = {
    "right padding": lambda dtype: Job(model_of(dtype=dtype), steps=2),
    "left padding": lambda dtype: Job(model_of(dtype=dtype), score=left_padded, engine=eager),
    "packing": lambda dtype: Job(model_of(dtype=dtype), score=packed, engine=eager, steps=2),
    "continuous batching": lambda dtype: Job(model_of(dtype=dtype), continuous, steps=2),
    "fused engine": lambda dtype: served(dtype, steps=2),
    "one temperature": lambda dtype: Job(model_of(dtype=dtype), partial(generate, temperature=0.7), temperature=0.7),
    "greedy": lambda dtype: Job(model_of(dtype=dtype), partial(generate, do_sample=False)),
    "no cache": lambda dtype: Job(model_of(dtype=dtype), partial(generate, use_cache=False)),
    "static cache": lambda dtype: Job(model_of(dtype=dtype), partial(generate, cache_implementation="static")),
    "two updates": lambda dtype: Job(model_of(dtype=dtype), updates=2),
    "experts": lambda dtype: Job(experts(dtype), engine=eager),
    "learnt positions": lambda dtype: Job(gpt2(dtype), engine=eager),
}

# Each with the finding's code and its module.
FAULTS = {
    "stale copy": (
        lambda dtype: Job(model_of(dtype=dtype), engine=eager, synchronise=lambda *_: None, steps=2, rate=1e-5),
        "weights-unsynchronised",
        "model.embed_tokens",
    ),
    "stale fused weight": (
        lambda dtype: served(dtype, synchronise=partial(engine.load, but="blocks.1.attention.qkv"), steps=2),
        "weights-unsynchronised",
        f"{ATTENTION}.q_proj",
    ),
    "temperature": (
        lambda dtype: Job(model_of(dtype=dtype), partial(generate, temperature=0.8)),
        "sampling-differs",
        "",
    ),
    "trainer's temperature": (lambda dtype: Job(model_of(dtype=dtype), temperature=0.9), "sampling-differs", ""),
    "top-p": (lambda dtype: Job(model_of(dtype=dtype), partial(continuous, top_p=0.9)), "sampling-differs", ""),
    "router": (lambda dtype: Job(experts(dtype), engine=biased_router), "routing-differs", "model.layers.1.mlp.gate"),
    "cache in 8 bits": (
        lambda dtype: served(dtype, changed("blocks.1.attention", stored=lambda own: own.to(torch.float8_e5m2))),
        "lower-precision",
        ATTENTION,
    ),
    "window": (lambda dtype: served(dtype, changed("blocks.1.attention", window=10)), "wrong-result", ATTENTION),
    "kernel": (
        lambda dtype: Job(
            model_of(dtype=dtype),
            continuous,
            engine=hooked("model.layers.0.mlp.up_proj", lambda _, result: result * (torch.arange(96) < 92)),
        ),
        "wrong-result",
        "model.layers.0.mlp.up_proj",
    ),
    "scale": (
        lambda dtype: Job(model_of(dtype=dtype), engine=changed(ATTENTION, scaling=0.2)),
        "setting-differs",
        ATTENTION,
    ),
    "positions": (
        lambda dtype: Job(model_of(dtype=dtype), engine=late_positions),
        "positions-differ",
        "model.layers.0.self_attn",
    ),
    "learnt positions, padded": (lambda dtype: Job(gpt2(dtype), score=left_padded), "positions-differ", "transformer"),
    "lost mask": (
        lambda dtype: Job(model_of(dtype=dtype), score=without_mask),
        "context-differs",
        "model.layers.0.self_attn",
    ),
    "leaking pack": (
        lambda dtype: Job(model_of(dtype=dtype), score=leaking),
        "context-differs",
        "model.layers.0.self_attn",
    ),
    "dropout": (lambda dtype: Job(gpt2(dtype, resid_pdrop=0.1)), "mode-differs", "transformer.h.0.attn.resid_dropout"),
}
