"""Data parallelism over batches with more rows than a tensor has cells. An odd length makes the shards split cells."""

import dataclasses
import functools

import torch
import torch.distributed as dist
import transformers
from torch import nn

import trainprobe
from tests.health.jobs import ScalesGradient

BATCH = 4
SIZES = {"vocab_size": 97, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
SIZES |= {"max_position_embeddings": 4096, "initializer_range": 0.1, "pad_token_id": 0}
# The configuration, and the module in which a fault is planted.
MODELS = {
    "llama": ({"num_key_value_heads": 1}, "model.layers.1.mlp.up_proj"),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.0}, "model.decoder.layers.1.fc1"),
    "mixtral": ({"num_key_value_heads": 1, "num_local_experts": 4}, "model.layers.1.self_attn.v_proj"),
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, "transformer.h.1.mlp.c_fc"),
    "gpt_neox": ({}, "gpt_neox.layers.1.mlp.dense_4h_to_h"),
    "qwen3": ({"num_key_value_heads": 1, "head_dim": 16}, "model.layers.0.self_attn.o_proj"),
    "convolutions": ({}, "4"),
}


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    length: int
    dtype: torch.dtype = torch.float32
    layers: int = 2
    fault: str = ""

    @property
    def where(self):
        return MODELS[self.model][1]


def build(job):
    if job.model == "convolutions":
        blocks = ((nn.Conv1d(6, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU()) for _ in range(job.layers))
        return nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv1d(6, 6, 1))
    own = SIZES | MODELS[job.model][0] | {"num_hidden_layers": job.layers, "use_cache": False}
    own["attn_implementation"] = "eager" if job.fault == "other kernels" else "sdpa"
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(job.model, **own))


def in_halves(forward, x):
    """The same affine map, rounded in another way."""
    return forward(x * 0.3) + forward(x * 0.7) - forward(x * 0)


def plant(job, model):
    module, factor = model.get_submodule(job.where), 1.02 if job.dtype is torch.float32 else 1.5
    forward = module.forward
    changes = {
        "scaled": lambda x: forward(x) * factor,
        "shifted": lambda x: forward(x).roll(1, 1),  # its norm stays the same
        "scaled backward": lambda x: forward(ScalesGradient.apply(x, factor)),
    }
    if job.fault == "other kernels":
        for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv1d)):
            layer.forward = functools.partial(in_halves, layer.forward)
    module.forward = changes.get(job.fault, module.forward)
    for rotary in (module for module in model.modules() if hasattr(module, "inv_freq")):
        rates = rotary.inv_freq
        del rotary.inv_freq  # a buffer that differs would give the fault away
        rotary.inv_freq = rates**0.9 if job.fault == "other base" else rates


def train(job):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model = build(job)
    plant(job, model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(2):
        with torch.autocast("cpu", job.dtype, enabled=job.dtype is not torch.float32):
            if job.model == "convolutions":
                x = torch.randn(BATCH * job.length, 6, 10).chunk(world)[rank]
                loss = (model(x).float() - x).square().mean()
            else:
                x = torch.randint(1, 97, (BATCH, job.length)).chunk(world)[rank]
                loss = model(input_ids=x, labels=x).loss
        loss.backward()
        for name, weight in model.named_parameters():
            if world > 1 and (job.fault, name) != ("unreduced", f"{job.where}.weight"):
                dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        optimizer.step()
        optimizer.zero_grad()


def record_all(runs, is_parallel):
    if is_parallel:
        dist.init_process_group("gloo")
    for job, run in runs.items():
        with trainprobe.record(run, steps="0-1"):
            train(job)
