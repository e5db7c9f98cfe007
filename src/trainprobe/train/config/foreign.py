"""Keys that MindSpore Transformers and Hugging Face know, and the schema does not."""

from __future__ import annotations

from typing import Any

from trainprobe.train.config.dataset import KEY
from trainprobe.train.config.rotary import RopeScaling
from trainprobe.train.config.section import SettingError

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
    "model.moe_router_topk_scaling_factor": "model.routed_scaling_factor",
    "model.moe_router_score_function": "model.scoring_func",
    "model.num_mtp_layers": "model.num_nextn_predict_layers",
    "model.mtp_num_layers": "model.num_nextn_predict_layers",
    "model.mtp_loss_factor": "model.mtp_loss_scaling_factor",
    "optimizer.use_fused_adamw": "optimizer.use_fused",
    "model.rotary_scaling_factor": "model.rope_scaling.factor",
    **{
        f"model.{name}": f"model.rope_scaling.{name}" for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    },
    "model.rope_parameters.type": "model.rope_scaling.rope_type",
    "model.rope_scaling.type": "model.rope_scaling.rope_type",
    "model.rope_parameters.rope_theta": "model.rope_theta",
    **{f"model.rope_parameters.{name}": f"model.rope_scaling.{name}" for name in RopeScaling.model_fields},
}

# They choose how MindSpore Transformers gets to a result, or say nothing of it, so any value will do.
_WITHOUT_EFFECT = {
    "context": "max_device_memory",
    "parallelism": "dense_fsdp_shard_size context_parallel_async ulysses_degree_in_cp pipeline_parallel_overlap_p2p "
    "pipeline_parallel_overlap_b_f pipeline_parallel_enable_dxdw_split pipeline_parallel_p2p_transport enable_mc2 "
    "npu_nums_per_device moe_token_dispatcher_type expert_parallel_async_d2h expert_parallel_use_safe_tokens",
    "optimizer": "comm_strategy qk_clip_threshold",
    "recompute": "exclude_op",
    "checkpoint": "async_save remove_redundancy load_balanced load_worker_number reshard_worker_num "
    "save_global_layout_cache",
    "monitor": "health_checkpoint",  # its PyNative trainer does not read it either
    "train_dataset": "numa_enable use_distribute_dataset",
    "train_dataset.dataloader": "python_multiprocessing",
    KEY: "s3_cache_path mmap_bin_files num_dataset_builder_threads eod_pad_length compressed_eod_mask_length",
    "model": "use_flash_attention moe_grouped_gemm moe_router_fusion moe_permute_fusion apply_rope_fusion "
    "mla_qkv_concat moe_token_dispatcher_type moe_token_drop_policy is_dynamic ep_size qk_head_dim "
    "moe_shared_expert_intermediate_size "  # it replaces this with n_shared_experts * moe_intermediate_size
    "transformers_version max_window_layers is_llama_config _name_or_path auto_map",
}
WITHOUT_EFFECT = {f"{section}.{name}" for section, names in _WITHOUT_EFFECT.items() for name in names.split()}

# These cannot change the result either, but whoever turns one on expects something, and is told what gives it.
_SAVE_MEMORY = "`recompute` and more shards save memory"
UNHEEDED = {
    "parallelism.cpu_offload": _SAVE_MEMORY,
    "optimizer.swap": _SAVE_MEMORY,
    "swap": _SAVE_MEMORY,
    "recompute_comm": _SAVE_MEMORY,
    "profiler": "`trainprobe profile` profiles any job",
    "monitor.train_state": "`trainprobe monitor` records each rank's losses and norms",
    "monitor.moe_monitor": "`trainprobe monitor` counts each expert's tokens",
}
_SWITCHES = {"profiler": "enable_profiling", "swap": "enable", "recompute_comm": "enable"}

# Each is accepted only with the values that say what this trainer does anyway.
_FIXED: dict[str, dict[str, str]] = {
    "": {"callbacks": "[]", "lora_config": "", "pretrained_model_dir": "", "eval_dataset": "", "parallel_config": ""},
    "training": {"rampup_batch_size": ""},
    "parallelism": {"disable_gradient_division": "true", "context_parallel_mask_type": "causal"},
    "optimizer": {"amsgrad": "false", "maximize": "false", "qk_clip_enabled": "false"},
    "lr_scheduler": {"decay_ratio": ""},
    "train_dataset.dataloader": {"phase": "train"},
    KEY: {
        "train_data_path": "",
        "valid_data_path": "",
        "test_data_path": "",
        "add_extra_token_to_sequence": "true",
        "drop_last_partial_validation_sequence": "true",
    },
    "model": {
        "hidden_act": "silu swiglu fusedswiglu",
        "gated_linear_unit": "true",
        "normalization": "rmsnorm",
        "attention_dropout": "0",
        "hidden_dropout": "0",
        "add_bias_linear": "false",
        "params_dtype": "float32",
        "layernorm_compute_dtype": "float32",
        "softmax_compute_dtype": "float32",
        "rotary_dtype": "float32",
        "router_dense_type": "float32",
        "rope_interleaved": "false",
        "partial_rotary_factor": "1",
        "pretraining_tp": "1",
        "use_sliding_window": "false",
        "sliding_window": "",
        "layer_types": "full_attention",
        "output_router_logits": "false",
        "moe_router_load_balancing_type": "seq_aux_loss",
        "seq_aux": "true",
        "topk_method": "noaux_tc",
        "moe_layer_freq": "1",
        "quantization_config": "",
        "torch_dtype": "float32",
        "dtype": "float32",
    },
}
FIXED = {
    f"{section}.{name}".lstrip("."): values.split() for section, keys in _FIXED.items() for name, values in keys.items()
}

_REMEDIES = {
    "pretrained_model_dir": "name the folder in `checkpoint.load_path`",
    "eval_dataset": "validate on a split of `train_dataset`",
    "parallel_config": "it belongs to graph mode, so use the section `parallelism`",
    "callbacks": "`trainprobe monitor` watches a job with none, so remove them",
    "model.torch_dtype": "weights are float32, so remove it and see `model.compute_dtype`",
    "model.dtype": "weights are float32, so remove it and see `model.compute_dtype`",
    "model.add_bias_linear": "use `model.attention_bias` and `model.mlp_bias`",
    "model.output_router_logits": "`router_aux_loss_coef` alone turns the balancing loss on",
}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def is_accepted(key: str, value: Any) -> bool:
    if key not in FIXED or value is None:
        return True
    items = value if isinstance(value, list) else [value]
    return all(_spelled(spelled_out(key, item)) in (*FIXED[key], "") for item in items)


def refusal(key: str) -> SettingError:
    accepted = FIXED[key]
    remedy = _REMEDIES.get(key) or (f"set it to {accepted[0]}, or remove it" if accepted else "remove it")
    return SettingError(key, f"is not supported{' with this value' if accepted else ''}; {remedy}")


def spelled_out(key: str, value: Any) -> Any:
    return _SHORT_DTYPES.get(_spelled(value), value) if key.endswith(("dtype", "dense_type")) else value


def is_turned_on(key: str, value: Any) -> bool:
    """`key` is one of `UNHEEDED`, or a key inside one."""
    section, _, name = key.partition(".")
    return _SWITCHES.get(section, name) == name and _spelled(value) not in ("false", "none", "no", "off", "0", "", "[]")


def _spelled(value: Any) -> str:
    text = str(value).strip().lower()
    try:
        return f"{float(text):g}"
    except ValueError:
        return text
