"""Tiny expert models of transformers, each with one of its implementations of the experts."""

import torch
import transformers

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "output_router_logits": True},
    "mixtral": {"num_local_experts": 8, "output_router_logits": True},
    "deepseek_v3": {"moe_intermediate_size": 16, **_LATENT, **_GROUPS},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "sliding_window": 8},
}
IMPLEMENTATIONS = ["grouped_mm", "batched_mm", "eager"]


def train(name, implementation, dtype, seed=0, **sizes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **_SIZES | MODELS.get(name, {}) | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation, dtype=dtype)
    ids = torch.randint(64, (2, 12))
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
