"""Tiny models, with sizes that do not divide evenly wherever the layouts allow that."""

import copy
import os
import pathlib

import numpy as np

from trainprobe.train.data.indexed import write_token_file

EOD = 1
LLAMA = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 44,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 8}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "n_group": 4,
    "topk_group": 2,
    "router_aux_loss_coef": 0.02,
    "moe_router_bias_update_rate": 0.01,
    "max_position_embeddings": 64,
    "rope_theta": 50,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
OTHER_DEEPSEEK = {
    "q_lora_rank": None,
    "v_head_dim": 12,
    "moe_intermediate_size": 8,
    "n_shared_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "rope_interleave": False,
    "rope_scaling": None,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "num_nextn_predict_layers": 2,
}
MODELS = {
    "llama": LLAMA,
    "tied": LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen3": QWEN3,
    "moe": QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
        "router_aux_loss_coef": 0.05,
    },
    "deepseek": DEEPSEEK,
    "moonlight": DEEPSEEK | OTHER_DEEPSEEK,
}
SOURCE = "train_dataset.dataloader.config"
SEPARATE_DOCUMENTS = {f"{SOURCE}.create_compressed_eod_mask": True, f"{SOURCE}.reset_position_ids": True}


def write_corpus(prefix, count=300, seed=0, vocabulary=101):
    """Documents that count upward, so that there is something to learn."""
    random = np.random.default_rng(seed)
    lengths, starts = random.integers(1, 40, count), random.integers(0, vocabulary, count)
    documents = [
        np.append((start + np.arange(n)) % (vocabulary - 2) + 2, EOD) for n, start in zip(lengths, starts, strict=True)
    ]
    write_token_file(str(prefix), documents, vocabulary)
    return str(prefix)


def sparse_corpus(prefix, documents, length):
    write_token_file(prefix, [np.zeros(length, int)], 100)
    head = pathlib.Path(f"{prefix}.idx").read_bytes()[:18]
    parts = [
        np.array([documents, documents + 1]),
        np.full(documents, length, np.int32),
        np.arange(documents) * 2 * length,
    ]
    pathlib.Path(f"{prefix}.idx").write_bytes(
        head + b"".join(part.tobytes() for part in [*parts, np.arange(documents + 1)])
    )
    os.truncate(f"{prefix}.bin", 2 * documents * length)
    return prefix


def tiny(corpus, output, model="llama"):
    """The model's name may be followed by `+documents` and `+muon`."""
    model, *more = model.split("+")
    # Masking the ends of documents gives ranks and micro-batches unequal numbers of tokens.
    source = {"seq_length": 16, "eod": EOD, "eod_mask_loss": True, "split": "9,1,0", "data_path": ["1", corpus]}
    source |= {key.rpartition(".")[2]: True for key in SEPARATE_DOCUMENTS if "documents" in more}
    return {
        "output_dir": str(output),
        "model": copy.deepcopy(MODELS[model]),
        "training": {"steps": 10, "local_batch_size": 2, "global_batch_size": 8},
        "optimizer": {"weight_decay": 0.1} | ({"type": "Muon"} if "muon" in more else {}),
        "lr_scheduler": {"type": "CosineWithWarmUpLR", "learning_rate": 3e-3, "warmup_steps": 2, "total_steps": 10},
        "train_dataset": {"num_parallel_workers": 0, "dataloader": {"sizes": [200, 0, 0], "config": source}},
    }


def parallel(text):
    """`tp=2 strategy=optim` as overrides. A name with a dot is a whole key."""
    names = {
        "replicate": "data_parallel_replicate",
        "shard": "data_parallel_shard",
        "strategy": "data_parallel_shard_strategy",
        "tp": "tensor_parallel",
        "cp": "context_parallel",
        "method": "context_parallel_method",
        "pp": "pipeline_parallel",
        "schedule": "pipeline_parallel_schedule",
        "chunks": "pipeline_parallel_interleave_num",
        "ep": "expert_parallel",
    }
    pairs = (word.split("=") for word in text.split())
    return {name.rstrip(".") if "." in name else f"parallelism.{names.get(name, name)}": value for name, value in pairs}
