"""The loops that `benchmarks.training` times. Each stops after every update, until its socket lets it go on."""

import json
import os
import socket
import sys
import time

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainprobe import Trainer
from trainprobe.train.config.model import Model
from trainprobe.train.heap import keeping_freed_memory
from trainprobe.train.loop import peak_process_memory
from trainprobe.train.pytorch.decoder import Decoder


def hugging_face_model(config):
    settings = Model(**config["model"]).to_hugging_face(LENGTH) | {"use_cache": False}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))


def trainprobe(config):
    Trainer(config).train()


def compiled(config):
    Trainer(config, overrides={"training.compile": True, "checkpoint.enable_save": False}).train()


def transformers_keeping_memory(config):
    with keeping_freed_memory():
        transformers_trainer(config)


def transformers_trainer(config):
    rows = torch.randint(config["model"]["vocab_size"], (4096, LENGTH))
    arguments = transformers.TrainingArguments(
        config["output_dir"],
        max_steps=config["training"]["steps"],
        per_device_train_batch_size=BATCH,
        weight_decay=0.01,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(hugging_face_model(config), arguments, train_dataset=dataset).train()


def bare_loop(model, layers, loss_of):
    """No data to read, no clipping and no logging."""
    torch.distributed.init_process_group("gloo")
    for module in (*layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    while True:
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()


def bare_own_decoder(config):
    settings = Model(**config["model"])
    model = Decoder(settings, range(settings.num_hidden_layers))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.02)
    tokens, positions = torch.randint(settings.vocab_size, (BATCH, LENGTH + 1)), torch.arange(LENGTH)[None]
    bare_loop(
        model,
        model.model.layers.values(),
        lambda: model(tokens[:, :-1], positions, labels=tokens[:, 1:]) / (BATCH * LENGTH),
    )


def bare_transformers_model(config):
    model, tokens = hugging_face_model(config), torch.randint(config["model"]["vocab_size"], (BATCH, LENGTH))
    bare_loop(model, model.model.layers, lambda: model(tokens, labels=tokens).loss)


def take_turn(*_):
    global released
    CONDUCTOR.sendall(f"{time.perf_counter() - released} {peak_process_memory() - IMPORTED}".encode())
    if not CONDUCTOR.recv(16):
        os._exit(0)
    released = time.perf_counter()


CONFIG = json.loads(sys.argv[2])
LENGTH, BATCH = CONFIG["train_dataset"]["dataloader"]["config"]["seq_length"], CONFIG["training"]["local_batch_size"]
# Every job imports both, so that its memory counts from the same point.
_ = transformers.Trainer, transformers.AutoModelForCausalLM, transformers.DeepseekV3ForCausalLM
IMPORTED = peak_process_memory()
CONDUCTOR = socket.socket(socket.AF_UNIX)
CONDUCTOR.connect(sys.argv[3])
released = time.perf_counter()
register_optimizer_step_post_hook(take_turn)
globals()[sys.argv[1]](CONFIG)
