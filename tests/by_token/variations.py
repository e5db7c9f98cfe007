"""Further jobs, in the form of `cases.py`: other architectures, decoding loops, samplers and faults."""

from functools import partial

import numpy as np
import torch
import transformers

from tests.by_token import jobs
from tests.by_token.cases import ATTENTION, changed, eager, gpt2, hooked, served
from tests.by_token.jobs import Job, continuous, experts, generate, left_padded, model_of, packed


def multinomial(logits):
    return torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def sorted_top_p(logits, share):
    probabilities, order = logits.float().softmax(-1).sort(descending=True)
    probabilities[probabilities.cumsum(-1) - probabilities > share] = 0
    return order.gather(-1, torch.multinomial(probabilities, 1))[:, 0]


def with_numpy(logits):
    noise = np.random.default_rng(int(torch.randint(1 << 30, ()))).gumbel(size=logits.shape)
    return torch.tensor((logits.float().numpy() + noise).argmax(-1))


@torch.no_grad()
def in_turns(model, prompts, sample=multinomial, count=8):
    """Each request has a cache of its own, and the model is told no positions."""
    sequences, caches = [list(own) for own in prompts], [transformers.DynamicCache() for _ in prompts]
    for _ in range(count):
        for sequence, cache in zip(sequences, caches, strict=True):
            ids = torch.tensor([sequence[cache.get_seq_length() :]])
            sequence += sample(model(ids, cache=cache).logits[:, -1]).tolist()
    return sequences


@torch.no_grad()
def shrinking(model, prompts, sample=multinomial, keep=lambda rows: rows):
    """Prompts of one length, fed in two chunks. The first row leaves the batch after every third token."""
    sequences, cache = [own[:5] for own in prompts], transformers.DynamicCache()
    running, ids = list(sequences), torch.tensor(sequences)
    model(ids[:, :3], cache=cache)
    ids = ids[:, 3:]
    for turn in range(1, 10):
        ids = sample(model(ids, cache=cache).logits[:, -1])[:, None]
        for sequence, token in zip(running, ids.tolist(), strict=True):
            sequence += token
        if turn % 3 == 0:
            cache.batch_select_indices(keep(torch.arange(1, len(running))))
            running, ids = running[1:], ids[1:]
    return sequences


def two_turns(model, prompts):
    return generate(model, [[*own, 7, 8, 9] for own in generate(model, prompts, 5)], 5)


def in_micro_batches(model, sequences):
    ids, mask = jobs.padded(sequences, "right")
    return ids, torch.cat([model(ids[n : n + 2], attention_mask=mask[n : n + 2]).logits for n in (0, 2)])


def under_autocast(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def edited(function):
    def change(model):
        with torch.no_grad():
            function(model)
        return model

    return change


def swap_keys_and_values(model):
    attention = model.get_submodule(ATTENTION)
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


def late_softmax(model):
    """A softmax that is too flat once the cache is over 13 long."""
    attention = eager(model).get_submodule(ATTENTION)
    forward, scale = attention.forward, attention.scaling

    def faulty(hidden_states, **others):
        is_wrong = hidden_states.shape[1] == 1 and others["position_ids"].max() >= 13
        attention.scaling = scale * (0.5 if is_wrong else 1)
        result = forward(hidden_states, **others)
        attention.scaling = scale
        return result

    attention.forward = faulty
    return model


def other_base(model):
    model.model.rotary_emb.inv_freq **= 1.5
    return model


def retokenised(model, sequences):
    return jobs.right_padded(model, [[*own[:-4], 5, *own[-2:]] for own in sequences])


def siblings(step):
    return [own for own in jobs.prompts_of(step, (6, 11)) for _ in range(4)]


def mamba(dtype):
    return model_of("mamba2", dtype, "eager", num_heads=8, head_dim=16, n_groups=1, state_size=8, chunk_size=8)


def qwen3(dtype):
    return model_of("qwen3", dtype, head_dim=16, tie_word_embeddings=True)


HEALTHY = {
    "requests in turns": lambda dtype: Job(qwen3(dtype), in_turns, packed),
    "shrinking batch": lambda dtype: Job(model_of("olmo2", dtype), shrinking, left_padded),
    "sorted sampler": lambda dtype: Job(qwen3(dtype), partial(in_turns, sample=partial(sorted_top_p, share=2))),
    "categorical": lambda dtype: Job(
        gpt2(dtype), partial(shrinking, sample=lambda own: torch.distributions.Categorical(logits=own.float()).sample())
    ),
    "two turns": lambda dtype: Job(model_of("phi3", dtype), two_turns, engine=eager),
    "micro-batches": lambda dtype: Job(qwen3(dtype), score=in_micro_batches, steps=2),
    "autocast": lambda dtype: Job(
        qwen3(torch.float32), score=under_autocast(packed), engine=lambda own: own.to(dtype), steps=2
    ),
    "checkpointing": lambda dtype: Job(checkpointed(model_of("gpt_neox", dtype)), score=left_padded),
    "siblings": lambda dtype: Job(
        qwen3(dtype), partial(continuous, batch_tokens=64, temperature=0.2), prompts=siblings, temperature=0.2
    ),
    "shared prefix": lambda dtype: Job(
        model_of(dtype=dtype),
        partial(continuous, batch_tokens=280, count=5),
        prompts=lambda step: [jobs.prompts_of(9, [270])[0] + own for own in jobs.prompts_of(step)],
    ),
    "sliding window": lambda dtype: Job(model_of("mistral", dtype, sliding_window=6), continuous, packed),
    "experts, continuous": lambda dtype: Job(model_of("mixtral", dtype, num_local_experts=4), continuous, packed),
    "soft cap": lambda dtype: Job(
        model_of("gemma2", dtype, "eager", head_dim=16, final_logit_softcapping=2.0), score=left_padded
    ),
    "float16 engine": lambda dtype: Job(qwen3(torch.bfloat16), engine=lambda own: own.half()),
    "assisted": lambda dtype: Job(
        model_of(dtype=dtype),
        lambda model, prompts: [
            generate(model, [own * 2], do_sample=False, prompt_lookup_num_tokens=3)[0] for own in prompts
        ],
    ),
}

FAULTS = {
    "swapped weights": (
        lambda dtype: Job(qwen3(dtype), engine=edited(swap_keys_and_values)),
        "weights-unsynchronised",
        f"{ATTENTION}.k_proj",
    ),
    "one stale norm": (
        lambda dtype: Job(model_of("olmo2", dtype), engine=edited(lambda own: own.model.norm.weight[:3].mul_(1.01))),
        "weights-unsynchronised",
        "model.norm",
    ),
    "one stale expert": (
        lambda dtype: Job(
            experts(dtype),
            continuous,
            engine=edited(lambda own: own.model.layers[0].mlp.experts.down_proj[5].mul_(1.01)),
        ),
        "weights-unsynchronised",
        "model.layers.0.mlp.experts",
    ),
    "default top-k": (lambda dtype: Job(qwen3(dtype), partial(generate, top_k=50)), "sampling-differs", ""),
    "repetition penalty": (
        lambda dtype: Job(qwen3(dtype), partial(generate, repetition_penalty=2.0, count=16)),
        "sampling-differs",
        "",
    ),
    "sorted top-p": (
        lambda dtype: Job(gpt2(dtype), partial(in_turns, sample=partial(sorted_top_p, share=0.8))),
        "sampling-differs",
        "",
    ),
    "fewer experts": (
        lambda dtype: Job(experts(dtype), engine=changed("model.layers.1.mlp.gate", top_k=1)),
        "routing-differs",
        "model.layers.1.mlp.gate",
    ),
    "engine in bfloat16": (
        lambda dtype: Job(qwen3(torch.float32), continuous, engine=lambda own: own.bfloat16()),
        "lower-precision",
        "model.embed_tokens",
    ),
    "generation under autocast": (
        lambda dtype: Job(model_of("phi3"), under_autocast(generate)),
        "lower-precision",
        "model.layers.0.self_attn.qkv_proj",
    ),
    "weights in 8 bits": (
        lambda dtype: Job(
            qwen3(dtype),
            engine=edited(
                lambda own: [w.copy_(w.to(torch.float8_e4m3fn)) for w in own.model.layers[1].mlp.parameters()]
            ),
        ),
        "lower-precision",
        "model.layers.1.mlp.gate_proj",
    ),
    "activations in 8 bits": (
        lambda dtype: Job(
            qwen3(dtype),
            engine=hooked("model.layers.1.mlp.act_fn", lambda _, own: own.to(torch.float8_e4m3fn).to(own.dtype)),
        ),
        "lower-precision",
        "model.layers.1.mlp.act_fn",
    ),
    "late softmax": (
        lambda dtype: Job(model_of(dtype=dtype), partial(generate, count=10), engine=late_softmax),
        "wrong-result",
        ATTENTION,
    ),
    "other activation": (
        lambda dtype: Job(
            qwen3(dtype), engine=lambda own: changed("model.layers.1.mlp", act_fn=torch.nn.GELU())(eager(own))
        ),
        "wrong-result",
        "model.layers.1.mlp.act_fn",
    ),
    "rotary base": (
        lambda dtype: Job(qwen3(dtype), continuous, engine=other_base),
        "wrong-result",
        "model.layers.0.self_attn",
    ),
    "another row's cache": (
        lambda dtype: Job(qwen3(dtype), partial(shrinking, keep=lambda rows: rows - 1)),
        "wrong-result",
        "model.layers.0.self_attn",
    ),
    "no soft cap": (
        lambda dtype: Job(
            model_of("gemma2", dtype, "eager", head_dim=16, final_logit_softcapping=2.0),
            engine=edited(lambda own: setattr(own.config, "final_logit_softcapping", None)),
        ),
        "wrong-result",
        "",
    ),
    "packed state": (lambda dtype: Job(mamba(dtype), score=packed), "context-differs", "backbone.layers.0.mixer"),
    "NaN in a kernel": (
        lambda dtype: Job(
            qwen3(dtype),
            partial(generate, do_sample=False),
            engine=hooked("model.layers.1.mlp", lambda _, own: own * (torch.nan if own.shape[1] == 1 else 1)),
        ),
        "non-finite",
        "model.layers.1.mlp",
    ),
    "fused epsilon": (
        lambda dtype: served(dtype, changed("blocks.0.norm1", eps=1e-2)),
        "setting-differs",
        "model.layers.0.input_layernorm",
    ),
    "fused, wrong from the start": (
        lambda dtype: served(dtype, hooked("blocks.0.gate_up", lambda _, own: own.roll(96, -1))),
        "wrong-result",
        "model.layers.0.mlp",
    ),
}

# Nothing may be claimed of these. Each with the first finding's code.
UNSURE = {
    "sampled in NumPy": (lambda dtype: Job(qwen3(dtype), partial(shrinking, sample=with_numpy)), "logprobs-unseen"),
    "tokenised again": (lambda dtype: Job(qwen3(dtype), score=retokenised), "tokens-differ"),
    "another first token": (
        lambda dtype: Job(qwen3(dtype), score=lambda model, own: packed(model, [[3, *row] for row in own])),
        "nothing-comparable",
    ),
    "beam search": (
        lambda dtype: Job(qwen3(dtype), partial(generate, do_sample=False, num_beams=3)),
        "nothing-comparable",
    ),
}
