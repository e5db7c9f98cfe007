"""Planted faults. Every target also runs on kernels that round differently, so honest differences are present."""

import dataclasses
import functools
import types
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers

from tests.suite import models
from tests.suite.kernels import Kernel
from tests.suite.training import Job, adamw

LINEAR, SILU = "torch.nn.functional.linear", "torch.nn.functional.silu"
LAYER_NORM, CONV = "torch.nn.functional.layer_norm", "torch.nn.functional.conv2d"
ATTENTION = "torch.nn.functional.scaled_dot_product_attention"
ADAMW = "torch.optim.AdamW.step"


@dataclasses.dataclass(frozen=True)
class Fault:
    bench: Job
    changes: dict | Callable  # to the job; a subtle fault's are a function of its relative size
    phase: str
    module: str
    op: str
    source: str  # text of the right source line
    step: int = 0
    times: float | None = None  # a subtle fault is made this many times the healthy pair's error there
    device: str = "cpu"  # the target's
    other_rounding: bool = True  # a real device has its own

    def healthy(self):
        return self.bench.but(other_rounding=self.other_rounding, device=self.device)

    def target(self, healthy_error=0.0):
        if self.times is None:
            return self.healthy().but(**self.changes)
        return self.healthy().but(**self.changes(self.times * healthy_error))


# Wrong kernels


def noisy(size):
    def corrupt(result, args):
        noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(7)).to(result.device)
        return result + noise * (size * result.float().square().mean().sqrt())

    return corrupt


def scaled(size):
    return lambda result, args: result.double() * (1 + size)


def swap_two_rows(result, args):
    rows = result.reshape(-1, result.shape[-1]).clone()
    rows[[3, 17]] = rows[[17, 3]]
    return rows.reshape(result.shape)


def lose_last_rows(result, args):
    rows = result.reshape(-1, result.shape[-1]).clone()
    rows[-len(rows) // 8 :] = 0
    return rows.reshape(result.shape)


def set_one_element(value):
    def corrupt(result, args):
        flat = result.flatten().clone()
        flat[len(flat) // 3] = value
        return flat.reshape(result.shape)

    return corrupt


def through(dtype):
    return lambda result, args: result.to(dtype)


def kernel(*args, **kwargs):
    return {"kernel": Kernel(*args, **kwargs)}


def subtle(op, module, corruption, **kwargs):
    return lambda size: kernel(op, module, corruption(size), **kwargs)


# Wrong code and settings


def edit(path, change):
    return {"edit": lambda model: change(model.get_submodule(path))}


def attribute(path, name, value):
    return edit(path, lambda module: setattr(module, name, value))


def forward(path, function):
    return edit(path, lambda module: setattr(module, "forward", types.MethodType(function, module)))


def weight(path, change):
    return edit(path, lambda module: module.weight.data.copy_(change(module.weight.data.clone())))


def tanh_gelu(self, x):
    return F.gelu(x, approximate="tanh")


def quick_gelu(self, x):
    return x * torch.sigmoid(1.702 * x)


def mlp_through_half(self, x):
    gate = self.gate_proj(x).half()
    return self.down_proj(self.act_fn(gate.float()) * self.up_proj(x))


def _rotary(self, x, position_ids, *, guarded):
    """The matrix form, as in the public report of positions that bfloat16 could not tell apart."""
    frequencies = self.inv_freq[None, :, None].float().expand(len(position_ids), -1, 1)
    positions = position_ids[:, None, :].float()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=not guarded):
        angles = (frequencies @ positions).transpose(1, 2)
    both = torch.cat((angles, angles), dim=-1)
    return both.cos().to(x.dtype), both.sin().to(x.dtype)


def rotary(*, guarded):
    return forward("model.rotary_emb", lambda *args, **kwargs: _rotary(*args, **kwargs, guarded=guarded))


def attention_with(change):
    """Gives one attention module a back end that changes its mask first."""

    def attend(module, query, key, value, attention_mask, position_bias=None, scaling=None, **kwargs):
        mask = change(attention_mask, position_bias)
        output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scaling)
        return output.transpose(1, 2).contiguous(), None

    def install(module):
        name = f"planted_{change.__name__}"
        transformers.AttentionInterface.register(name, attend)
        module.config = type(module.config).from_dict(module.config.to_dict())
        module.config._attn_implementation_internal = name

    return install


def keep_mask(mask, bias):
    return mask


def drop_mask(mask, bias):
    return None


def additive_bias(mask, bias):
    return bias.masked_fill(~mask, float("-inf"))


def boolean_bias(mask, bias):
    additive = bias.masked_fill(~mask, float("-inf"))
    return additive.to(torch.bool)


def eager_without_mask(module):
    original = module.forward
    module.forward = lambda *args, **kwargs: original(*args, **{**kwargs, "attention_mask": None})


def other_batch_at(step):
    return {"batch": lambda name, seed: models.batch(name, seed + 50 * (seed % 100 == step))}


def optimizer(**changes):
    return {"optimizer": functools.partial(adamw, **changes)}


LLAMA, GPT2, BERT, T5 = Job("llama"), Job("gpt2"), Job("bert"), Job("t5")
RESNET, CONVNEXT, MIXTRAL = Job("resnet"), Job("convnext"), Job("mixtral")
LLAMA_16, BERT_16 = Job("llama", "autocast"), Job("bert", "autocast")
GPT2_16, CONVNEXT_16 = Job("gpt2", "bfloat16"), Job("convnext", "autocast")
MLP, SELF_ATTENTION = "model.layers.1.mlp", "model.layers.1.self_attn"
BERT_LAYER = "bert.encoder.layer.1"
STAGE = "resnet.encoder.stages.1.layers.0.layer.1"
T5_ATTENTION = "encoder.block.0.layer.0.SelfAttention"
BLOCK = "convnext.encoder.stages.1.layers.0"

# fmt: off
# ruff: noqa: E501  (a table reads better with a row to a line)
FAULTS = {
    # Under ten times the healthy pair's error.
    "subtle-silu": Fault(LLAMA, subtle("silu", f"{MLP}.act_fn", scaled), "forward", f"{MLP}.act_fn", SILU, "silu(", times=6),
    "subtle-matmul": Fault(LLAMA, subtle("mm", f"{MLP}.up_proj", noisy), "forward", f"{MLP}.up_proj", LINEAR, "self.up_proj(x)", times=6),
    "subtle-layer-norm": Fault(BERT, subtle("native_layer_norm", f"{BERT_LAYER}.output.LayerNorm", scaled), "forward", f"{BERT_LAYER}.output.LayerNorm", LAYER_NORM, "self.LayerNorm(", times=8),
    "subtle-convolution": Fault(CONVNEXT, subtle("convolution", f"{BLOCK}.dwconv", noisy), "forward", f"{BLOCK}.dwconv", CONV, "self.dwconv(", times=8),
    "subtle-expert": Fault(MIXTRAL, subtle("mm", f"{MLP}.experts", noisy, occurrence=1), "forward", f"{MLP}.experts", LINEAR, "self.down_proj[expert_idx]", times=7),
    "subtle-tanh": Fault(GPT2, subtle("tanh", "transformer.h.1.mlp.act", noisy), "forward", "transformer.h.1.mlp.act", "torch.tanh", "torch.tanh(", times=6),
    "subtle-backward-silu": Fault(LLAMA, subtle("silu_backward", f"{MLP}.act_fn", scaled, backward=True), "backward", f"{MLP}.act_fn", SILU, "silu(", times=6),
    "subtle-late-step": Fault(LLAMA, subtle("silu", f"{MLP}.act_fn", noisy, step=2), "forward", f"{MLP}.act_fn", SILU, "silu(", step=2, times=8),
    "subtle-silu-bfloat16": Fault(LLAMA_16, subtle("silu", f"{MLP}.act_fn", scaled), "forward", f"{MLP}.act_fn", SILU, "silu(", times=5.5),
    "subtle-matmul-bfloat16": Fault(BERT_16, subtle("addmm", f"{BERT_LAYER}.intermediate.dense", noisy), "forward", f"{BERT_LAYER}.intermediate.dense", LINEAR, "self.dense(", times=6),
    "subtle-layer-norm-bfloat16": Fault(GPT2_16, subtle("native_layer_norm", "transformer.h.1.ln_2", scaled), "forward", "transformer.h.1.ln_2", LAYER_NORM, "self.ln_2(", times=6),
    "subtle-backward-gelu-bfloat16": Fault(CONVNEXT_16, subtle("gelu_backward", f"{BLOCK}.act", noisy, backward=True), "backward", f"{BLOCK}.act", "torch.nn.functional.gelu", "self.act(", times=7),
    "subtle-router-bfloat16": Fault(Job("mixtral", "autocast"), subtle("mm", "model.layers.0.mlp.gate", noisy), "forward", "model.layers.0.mlp.gate", LINEAR, "router_logits = F.linear", times=7),
    # A slightly wrong activation or epsilon.
    "tanh-gelu": Fault(BERT, forward(f"{BERT_LAYER}.intermediate.intermediate_act_fn", tanh_gelu), "forward", f"{BERT_LAYER}.intermediate.intermediate_act_fn", "torch.nn.functional.gelu", 'approximate="tanh"'),
    "quick-gelu": Fault(CONVNEXT, forward(f"{BLOCK}.act", quick_gelu), "forward", f"{BLOCK}.act", "torch.Tensor.mul", "1.702 * x"),
    "layer-norm-epsilon": Fault(GPT2, attribute("transformer.h.1.ln_1", "eps", 1e-6), "forward", "transformer.h.1.ln_1", LAYER_NORM, "self.ln_1("),
    "rms-norm-epsilon-bfloat16": Fault(LLAMA_16, attribute("model.layers.0.input_layernorm", "variance_epsilon", 1e-5), "forward", "model.layers.0.input_layernorm", "torch.Tensor.add", "self.variance_epsilon"),
    "batch-norm-momentum": Fault(RESNET, attribute(f"{STAGE}.normalization", "momentum", 0.9), "forward", f"{STAGE}.normalization", "torch.nn.functional.batch_norm", "self.normalization("),
    # Lowered precision.
    "local-downcast": Fault(LLAMA, forward(MLP, mlp_through_half), "forward", MLP, "torch.Tensor.half", ".half()"),
    "lossy-convolution": Fault(CONVNEXT, kernel("convolution", f"{BLOCK}.dwconv", through(torch.float16)), "forward", f"{BLOCK}.dwconv", CONV, "self.dwconv("),
    "lossy-router-softmax": Fault(MIXTRAL, kernel("_softmax", f"{MLP}.gate", through(torch.bfloat16)), "forward", f"{MLP}.gate", "torch.nn.functional.softmax", "softmax(router_logits"),
    "float8-matmul-bfloat16": Fault(LLAMA_16, kernel("mm", "model.layers.0.self_attn.q_proj", through(torch.float8_e5m2)), "forward", "model.layers.0.self_attn.q_proj", LINEAR, "self.q_proj("),
    "rotary-under-autocast": Fault(LLAMA_16.but(**rotary(guarded=True)), rotary(guarded=False), "forward", "model.rotary_emb", "torch.Tensor.matmul", "frequencies @ positions"),
    # Permuted or lost rows.
    "swapped-rows": Fault(GPT2, kernel("addmm", "transformer.h.0.mlp.c_fc", swap_two_rows), "forward", "transformer.h.0.mlp.c_fc", "torch.addmm", "torch.addmm("),
    "swapped-embeddings-bfloat16": Fault(BERT_16, kernel("embedding", "bert.embeddings.word_embeddings", swap_two_rows), "forward", "bert.embeddings.word_embeddings", "torch.nn.functional.embedding", "self.word_embeddings("),
    "lost-expert-rows": Fault(MIXTRAL, kernel("mm", "model.layers.0.mlp.experts", lose_last_rows, occurrence=2), "forward", "model.layers.0.mlp.experts", LINEAR, "self.gate_up_proj[expert_idx]"),
    # Masks.
    "dropped-mask": Fault(BERT.but(**edit(f"{BERT_LAYER}.attention.self", attention_with(keep_mask))), edit(f"{BERT_LAYER}.attention.self", attention_with(drop_mask)), "forward", f"{BERT_LAYER}.attention.self", ATTENTION, "F.scaled_dot_product_attention("),
    "dropped-mask-eager-bfloat16": Fault(LLAMA_16.but(attention="eager"), edit(SELF_ATTENTION, eager_without_mask), "forward", SELF_ATTENTION, "torch.Tensor.add", "attn_weights + attention_mask"),
    "bias-as-boolean-mask": Fault(T5.but(**edit(T5_ATTENTION, attention_with(additive_bias))), edit(T5_ATTENTION, attention_with(boolean_bias)), "forward", T5_ATTENTION, "torch.Tensor.to", ".to(torch.bool)"),
    # One element.
    "late-element": Fault(LLAMA, kernel("mm", f"{MLP}.down_proj", set_one_element(0.05), step=2), "forward", f"{MLP}.down_proj", LINEAR, "self.down_proj(", step=2),
    "late-element-bfloat16": Fault(GPT2_16, kernel("addmm", "transformer.h.1.attn.c_attn", set_one_element(64.0), step=2), "forward", "transformer.h.1.attn.c_attn", "torch.addmm", "torch.addmm(", step=2),
    "nan": Fault(BERT, kernel("gelu", f"{BERT_LAYER}.intermediate", set_one_element(float("nan")), step=1), "forward", f"{BERT_LAYER}.intermediate.intermediate_act_fn", "torch.nn.functional.gelu", "self.act(", step=1),
    "backward-nan-bfloat16": Fault(LLAMA_16, kernel("silu_backward", f"{MLP}.act_fn", set_one_element(float("nan")), backward=True), "backward", f"{MLP}.act_fn", SILU, "silu("),
    # Wrong backward kernels.
    "backward-attention": Fault(LLAMA, kernel("_scaled_dot_product_*_backward", SELF_ATTENTION, scaled(1e-3), backward=True, output=1), "backward", SELF_ATTENTION, ATTENTION, "scaled_dot_product_attention("),
    "backward-layer-norm-weight": Fault(GPT2, kernel("native_layer_norm_backward", "transformer.h.0.ln_2", scaled(1e-3), backward=True, output=1, step=1), "backward", "transformer.h.0.ln_2", LAYER_NORM, "self.ln_2(", step=1),
    "backward-convolution": Fault(RESNET, kernel("convolution_backward", f"{STAGE}.convolution", lose_last_rows, backward=True, output=1), "backward", f"{STAGE}.convolution", CONV, "self.convolution("),
    "backward-relu": Fault(RESNET, kernel("threshold_backward", "resnet.encoder.stages.1.layers.0.activation", scaled(1e-4), backward=True), "backward", "resnet.encoder.stages.1.layers.0.activation", "torch.nn.functional.relu", "self.activation("),
    "recomputed-dropout": Fault(Job("gpt2", dropout=0.1, recompute="hooks", attention="eager"), {"preserve_rng": False}, "backward", "transformer.h.1.attn", "torch.nn.functional.dropout", "dropout("),
    # Weights, batches, optimizer and mode.
    "transposed-weight": Fault(LLAMA, weight(f"{SELF_ATTENTION}.o_proj", torch.t), "weight", f"{SELF_ATTENTION}.o_proj", LINEAR, "self.o_proj("),
    "weight-loaded-through-half": Fault(RESNET, weight(f"{STAGE}.convolution", torch.Tensor.half), "weight", f"{STAGE}.convolution", CONV, "self.convolution("),
    "another-batch": Fault(BERT, other_batch_at(1), "input", "", "transformers.models.bert.modeling_bert.BertForMaskedLM", "model(**batch)", step=1),
    "adam-epsilon": Fault(GPT2, optimizer(eps=1e-6), "optimizer", "transformer.wte", ADAMW, "scaler.step(optimizer)"),
    "adam-beta-bfloat16": Fault(LLAMA_16, optimizer(betas=(0.9, 0.95)), "optimizer", "model.embed_tokens", ADAMW, "scaler.step(optimizer)"),
    "coupled-weight-decay": Fault(LLAMA, {"optimizer": lambda weights: torch.optim.Adam(weights, lr=1e-3, weight_decay=0.1)}, "optimizer", "model.embed_tokens", "torch.optim.Adam.step", "scaler.step(optimizer)"),
    "eval-mode-batch-norm": Fault(RESNET, edit("", torch.nn.Module.eval), "forward", "resnet.embedder.embedder.normalization", "torch.nn.functional.batch_norm", "self.normalization("),
    "eval-mode-dropout": Fault(Job("bert", dropout=0.1), edit("", torch.nn.Module.eval), "forward", "bert.embeddings.dropout", "torch.nn.functional.dropout", "self.dropout("),
}
# fmt: on

# Four columns give the sketch too few samples of an error for so small a margin.
BELOW_THE_FLOOR = {"subtle-convolution"}
