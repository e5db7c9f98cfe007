"""Faults that a port of DeepSeek-V3 may have, planted in either back end by editing its source."""

import contextlib
import importlib
import inspect
import linecache
import textwrap
from unittest import mock

ATTENTION, ROUTER, SHARED = "model.layers.0.self_attn", "model.layers.1.mlp.gate", "model.layers.1.mlp.shared_experts"
MIXTURE = "model.layers.1.mlp"
# By name: where it shows first, the class and its method ("" is its forward pass), and what replaces what.
FAULTS = {
    "pairs not interleaved": (ATTENTION, "attention.LatentAttention._rotate", "self.settings.rope_interleave", "False"),
    "plain part scaled": (
        ATTENTION,
        "attention.LatentAttention.",
        "[queries, self._rotate(turning, ",
        "[queries * 0.9, self._rotate(turning, ",
    ),
    "yarn scale left out": (
        f"{ATTENTION}.attend",
        "attention.LatentAttention.__init__",
        "model.attention_scale",
        "model.head_size**-0.5",
    ),
    "groups ignored": (ROUTER, "experts.Router._eligible", "not self.settings.limits_groups", "True"),
    "weights not normalised": (ROUTER, "experts.Router.", "if model.norm_topk_prob:", "if False:"),
    "scaling factor left out": (ROUTER, "experts.Router.", "model.routed_scaling_factor", "1.0"),
    "balance of raw scores": (ROUTER, "experts.Router.", "_shares(scores)", "scores"),
    "shared gate and up swapped": (
        SHARED,
        "layers.MLP.",
        "F.silu(self.gate_proj(x)) * self.up_proj(x)",
        "F.silu(self.gate_proj(x)) * self.up_proj(x) if self.up_proj.weight.shape[0] > 20 "
        "else self.gate_proj(x) * F.silu(self.up_proj(x))",
    ),
    "shared expert scaled too": (
        MIXTURE,
        "experts.MixtureOfExperts.",
        "self.shared_experts(x)",
        "self.shared_experts(x) * 2.5",
    ),
    "latent vector scaled": (ATTENTION, "attention.LatentAttention.", "layernorm(latent)", "layernorm(latent) * 1.02"),
    "latent norm's epsilon": (
        f"{ATTENTION}.kv_a_layernorm",
        "attention.LatentAttention.__init__",
        "kv_lora_rank, LATENT_EPS",
        "kv_lora_rank, 1e-3",
    ),
    "pairs in the other order": (
        ATTENTION,
        "attention.LatentAttention._rotate",
        "x[..., 0::2], x[..., 1::2]",
        "x[..., 1::2], x[..., 0::2]",
    ),
    "a group too many": (ROUTER, "experts.Router._eligible", "settings.topk_group", "settings.topk_group + 1"),
    "bias subtracted": (ROUTER, "experts.Router.", "+ self.e_score_correction_bias", "- self.e_score_correction_bias"),
    "shared gate scaled": (
        SHARED,
        "layers.MLP.",
        "self.gate_proj(x)",
        "self.gate_proj(x) if self.up_proj.weight.shape[0] > 20 else self.gate_proj(x) * 1.01",
    ),
}


@contextlib.contextmanager
def planted(fault, framework):
    if fault is None:
        yield
        return
    _, place, old, new = FAULTS[fault]
    file, kind, method = place.split(".")
    module = importlib.import_module(f"trainprobe.train.{framework}.{file}")
    owner, method = getattr(module, kind), method or ("forward" if framework == "pytorch" else "construct")
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert source.count(old) == 1
    source, path = source.replace(old, new).replace("super()", f"super({kind}, self)"), f"/port/{file}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), vars(module), defined := {})
    with mock.patch.object(owner, method, defined[method]):
        yield
