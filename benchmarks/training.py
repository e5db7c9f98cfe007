"""The trainer's tokens per second, beside transformers.Trainer on one process and a bare FSDP2 loop on two."""

import argparse
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.launching import summary
from trainprobe.train.data.indexed import write_token_file


def llama(vocabulary, width, inner, layers, heads, key_value_heads, **more):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = (vocabulary, width, inner, layers, heads, key_value_heads)
    return {"model_type": "llama", **dict(zip(names.split(), sizes, strict=True)), **more}


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 192,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "num_nextn_predict_layers": 0,  # transformers does not train them
}
CASES = {  # the model, samples on a rank, their length, and the turns
    "tiny": (llama(257, 64, 192, 4, 4, 2), 2, 64, 400),
    "small": (llama(8192, 256, 768, 4, 4, 2), 4, 256, 50),
    "experts": (llama(8192, 256, 768, 4, 4, 2, **EXPERTS), 4, 256, 60),
    "deepseek": (llama(8192, 256, 768, 4, 4, 4, **DEEPSEEK), 4, 256, 60),
    "SmolLM2-135M": (llama(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True), 1, 512, 10),
}
PEERS = {1: ["transformers_trainer"], 2: ["bare_own_decoder", "bare_transformers_model"]}
WARM_UP = 3


def configuration(folder, model, batch, length):
    write_token_file(
        f"{folder}/data", np.random.default_rng(0).integers(model["vocab_size"], size=(2000, 500)), model["vocab_size"]
    )
    source = {"seq_length": length, "data_path": [f"{folder}/data"]}
    return {
        "output_dir": f"{folder}/output",
        "model": model,
        "training": {"steps": 1000, "local_batch_size": batch},
        # With workers, the reading would be done during the others' turns.
        "train_dataset": {"num_parallel_workers": 0, "dataloader": {"config": source}},
    }


@contextlib.contextmanager
def started(job, config, world, folder):
    with socket.socket() as spare, socket.socket(socket.AF_UNIX) as listener:
        spare.bind(("127.0.0.1", 0))
        cluster = {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spare.getsockname()[1])}
        spare.close()
        listener.bind(f"{folder}/{job}")
        listener.listen()
        listener.settimeout(600)
        words = [sys.executable, "-m", "benchmarks.training_jobs", job, json.dumps(config), f"{folder}/{job}"]
        variables = [
            cluster | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} if world > 1 else {} for rank in range(world)
        ]
        processes = [subprocess.Popen(words, env=os.environ | own, stdout=subprocess.DEVNULL) for own in variables]
        try:
            ranks = [listener.accept()[0] for _ in processes]
            for rank in ranks:
                rank.recv(64)
            yield ranks
        finally:
            for process in processes:
                process.kill()
                process.wait()


def take_step(ranks):
    """Its seconds, and by how many bytes the process has grown at its peak."""
    for rank in ranks:
        rank.sendall(b"go")
    return np.max([list(map(float, rank.recv(64).split())) for rank in ranks], 0)


def measure(case, world, peers):
    model, batch, length, turns = CASES[case]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        config = configuration(folder, model, batch, length)
        jobs = {job: stack.enter_context(started(job, config, world, folder)) for job in ("trainprobe", *peers)}
        seconds, memory = {job: [] for job in jobs}, {}
        for turn in range(WARM_UP + turns):  # the machine's speed drifts, so the jobs take turns of one step
            for job in random.Random(turn).sample(list(jobs), len(jobs)):
                taken, memory[job] = take_step(jobs[job])
                seconds[job].append(taken)
    own = seconds["trainprobe"][WARM_UP:]
    speed = world * batch * length * turns / sum(own)
    megabytes = {job: f"{size / 1e6:.0f} MB" for job, size in memory.items()}
    print(f"{case}, {world} rank(s): {speed:,.0f} tokens/s, {np.mean(own):.4f} s a step, {megabytes['trainprobe']}")
    for peer in peers:
        print(f"  {peer}: {summary(seconds[peer][WARM_UP:], own)}, {megabytes[peer]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ranks", nargs="+", type=int, choices=PEERS, default=list(PEERS))
    parser.add_argument("--also", nargs="+", choices=["compiled", "transformers_keeping_memory"], default=[])
    arguments = parser.parse_args()
    for world in arguments.ranks:
        for case in arguments.cases:
            measure(case, world, PEERS[world] + arguments.also)
