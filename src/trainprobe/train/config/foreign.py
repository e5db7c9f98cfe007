"""Keys that MindSpore Transformers and Hugging Face know, and the schema does not."""

from __future__ import annotations

from typing import Any

from trainprobe.train.config.dataset import KEY
from trainprobe.train.config.section import SettingError

_ANY = "*"

ALIASES = {
    "mode": "context.mode",
    "seed": "training.seed",
    "parallelism.data_parallel_shard_degree": "parallelism.data_parallel_shard",
    "parallelism.data_parallel_replicate_degree": "parallelism.data_parallel_replicate",
    **{
        f"parallelism.{kind}_parallel_degree": f"parallelism.{kind}_parallel"
        for kind in ("tensor", "context", "pipeline", "expert")
    },
    "model.num_layers": "model.num_hidden_layers",
    "model.ffn_hidden_size": "model.intermediate_size",
    "model.num_local_experts": "model.num_experts",
    "model.n_routed_experts": "model.num_experts",
    "model.moe_aux_loss_coeff": "model.router_aux_loss_coef",
    "model.rope_scaling.type": "model.rope_scaling.rope_type",
    "model.rope_parameters.rope_theta": "model.rope_theta",
    **{
        f"model.rope_parameters.{name}": f"model.rope_scaling.{name}"
        for name in "rope_type factor low_freq_factor high_freq_factor original_max_position_embeddings".split()
    },
}

# Each is accepted only with the values that say what this trainer does anyway.
_FIXED: dict[str, dict[str, str]] = {
    "": {"callbacks": "[]", "lora_config": "", "pretrained_model_dir": "", "eval_dataset": "", "parallel_config": ""},
    "context": {"max_device_memory": ""},
    "training": {"rampup_batch_size": ""},
    "parallelism": {
        "cpu_offload": "false",
        "disable_gradient_division": "true",
        "dense_fsdp_shard_size": "",
        "context_parallel_async": "false",
        "context_parallel_mask_type": "causal",
        "ulysses_degree_in_cp": "",
        "pipeline_parallel_overlap_p2p": "false",
        "pipeline_parallel_overlap_b_f": "false",
        "pipeline_parallel_enable_dxdw_split": "false",
        "pipeline_parallel_p2p_transport": "auto plain",
        "enable_mc2": "false",
        "npu_nums_per_device": "8",
        "moe_token_dispatcher_type": "alltoall",
        "expert_parallel_async_d2h": "false",
        "expert_parallel_use_safe_tokens": "false",
    },
    "optimizer": {"amsgrad": "false", "maximize": "false", "swap": "false"},
    "lr_scheduler": {"decay_ratio": ""},
    "recompute": {"exclude_op": "[]"},
    "checkpoint": {
        "async_save": "false",
        "remove_redundancy": "true false",  # a replica is never written twice, and loads everywhere
        "load_balanced": "false",
        "load_worker_number": "1",
        "reshard_worker_num": "1",
        "save_global_layout_cache": "true",
    },
    "monitor": {"health_checkpoint": "", "moe_monitor": ""},
    "monitor.train_state": dict.fromkeys(("local_norm", "local_loss", "device_norm", "device_loss"), "false"),
    "train_dataset": {"numa_enable": "false", "use_distribute_dataset": "false"},
    "train_dataset.dataloader": {"python_multiprocessing": "true false", "phase": "train"},
    KEY: {
        "train_data_path": "",
        "valid_data_path": "",
        "test_data_path": "",
        "s3_cache_path": "",
        "mmap_bin_files": "true",
        "num_dataset_builder_threads": "1",
        "add_extra_token_to_sequence": "true",
        "drop_last_partial_validation_sequence": "true",
        "eod_pad_length": "128",
        "compressed_eod_mask_length": "128",
    },
    "model": {
        "hidden_act": "silu swiglu fusedswiglu",
        "gated_linear_unit": "true",
        "normalization": "rmsnorm",
        "attention_dropout": "0",
        "hidden_dropout": "0",
        "add_bias_linear": "false",
        "use_flash_attention": "true",
        "params_dtype": "float32",
        "layernorm_compute_dtype": "float32",
        "softmax_compute_dtype": "float32",
        "rotary_dtype": "float32",
        "router_dense_type": "float32",
        "position_embedding_type": "rope",
        "rope_interleaved": "false",
        "partial_rotary_factor": "1",
        "pretraining_tp": "1",
        "use_sliding_window": "false",
        "sliding_window": "",
        "layer_types": "full_attention",
        "output_router_logits": "false",
        "multi_latent_attention": "false",
        "num_nextn_predict_layers": "0",
        "scoring_func": "softmax",
        "routed_scaling_factor": "1",
        "n_shared_experts": "0",
        "first_k_dense_replace": "0",
        "moe_grouped_gemm": "false",
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_router_enable_expert_bias": "false",
        "quantization_config": "",
        "qk_layernorm": "",
        "torch_dtype": "float32",
        "dtype": "float32",
        # These say nothing of the model, and come along when a config.json is pasted.
        **dict.fromkeys(("transformers_version", "max_window_layers", "is_llama_config", "_name_or_path"), _ANY),
    },
}
FIXED = {
    f"{section}.{name}".lstrip("."): values.split() for section, keys in _FIXED.items() for name, values in keys.items()
}

# Whole sections, accepted while this switch of theirs is off.
SWITCHES = {"profiler": "enable_profiling", "swap": "enable", "recompute_comm": "enable"}

_REMEDIES = {
    "pretrained_model_dir": "name the folder in `checkpoint.load_path`",
    "eval_dataset": "validate on a split of `train_dataset`",
    "parallel_config": "it belongs to graph mode, so use the section `parallelism`",
    "model.torch_dtype": "weights are float32, so remove it and see `model.compute_dtype`",
    "model.dtype": "weights are float32, so remove it and see `model.compute_dtype`",
    "model.qk_layernorm": "`model_type` decides this: qwen3 has these norms, and llama has none",
    "model.first_k_dense_replace": "list the dense layers in `model.mlp_only_layers`",
    "model.add_bias_linear": "use `model.attention_bias` and `model.mlp_bias`",
    "model.output_router_logits": "`router_aux_loss_coef` alone turns the balancing loss on",
}


def check_fixed(key: str, value: Any) -> None:
    accepted = FIXED[key]
    if accepted == [_ANY] or all(
        _spelled(item) in (*accepted, "") for item in (value if isinstance(value, list) else [value])
    ):
        return
    remedy = _REMEDIES.get(key) or (f"set it to {accepted[0]}, or remove it" if accepted else "remove it")
    raise SettingError(key, f"is not supported{' with this value' if accepted else ''}; {remedy}")


def check_switched_off(section: str, values: Any) -> None:
    switch = SWITCHES[section]
    if not isinstance(values, dict) or _spelled(values.get(switch) or False) != "false":
        raise SettingError(f"{section}.{switch}", "is not supported; set it to false, or remove the section")


def _spelled(value: Any) -> str:
    text = str(value).strip().lower()
    try:
        return f"{float(text):g}"
    except ValueError:
        return text
