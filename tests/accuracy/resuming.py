"""A job that saves a checkpoint and goes on, and the same job resumed from it, well or badly."""

import copy
import random

import numpy as np
import torch
import transformers
from torch import nn

SAVED_AT, LENGTH = 10, 14
# What is broken, and the part that must be named.
BROKEN = {
    "weights": "weights",
    "one weight": "weights",
    "rounded weights": "weights",
    "state": "optimizer-state",
    "rounded state": "optimizer-state",
    "count": "step-count",
    "schedule": "schedule",
    "data": "data-position",
    "generators": "generators",
    "loss scale": "loss-scale",
}


def spoil(checkpoint, broken, first_weights):
    """`checkpoint` has the model's and the optimizer's `state_dict()`."""
    weights, states = checkpoint["model"], checkpoint["optimizer"]["state"]
    matrices = [name for name, weight in weights.items() if weight.dim() > 1]
    for name in {"weights": list(weights), "one weight": matrices[1:2]}.get(broken, ()):
        weights[name] = first_weights[name]
    if broken == "rounded weights":
        weights |= {name: weight.bfloat16().to(weight.dtype) for name, weight in weights.items()}
    if broken == "state":
        states.clear()
    for state in states.values():
        if broken == "rounded state":
            state |= {key: value.bfloat16().float() for key, value in state.items() if value.dim()}
        if broken == "count":
            state["step"].zero_()


def train(checkpoint, broken=None, *, optimizer_class=torch.optim.AdamW, saved_at=SAVED_AT):
    """With an empty `checkpoint`, it starts from the beginning and fills that."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 32), nn.Dropout(0.2), nn.GELU(), nn.Linear(32, 50))
    optimizer = optimizer_class(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, 1.2 - step / 20))
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loss scale": scaler}
    steps = range(saved_at if checkpoint else 0, saved_at + LENGTH - SAVED_AT)
    if is_resumed := bool(checkpoint):
        spoil(checkpoint := copy.deepcopy(checkpoint), broken, model.state_dict())
        for name in parts.keys() - {broken}:
            parts[name].load_state_dict(checkpoint[name])
        if broken != "generators":
            torch.set_rng_state(checkpoint["generators"])
    for step in steps:
        if step == saved_at and not is_resumed:
            checkpoint |= copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
            checkpoint["generators"] = torch.get_rng_state()
        order = torch.Generator().manual_seed(step - saved_at * (broken == "data"))
        ids = torch.randint(50, (32,), generator=order)
        scaler.scale(nn.functional.cross_entropy(model(ids), (ids * 7 + 3) % 50)).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()


def train_with_trainer(folder, resumed_from=None, broken=None):
    """Without `resumed_from`, it saves that checkpoint in `folder`. A `broken` one is changed where it lies."""
    import safetensors.torch

    transformers.set_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = torch.randint(50, (400, 12), generator=torch.Generator().manual_seed(0))
    settings = {"max_steps": LENGTH, "save_steps": SAVED_AT, "learning_rate": 1e-2, "warmup_steps": 3, "use_cpu": True}
    settings |= {"report_to": [], "disable_tqdm": True, "ignore_data_skip": broken == "data"}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **settings),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    # Trainer makes a loss scaler only on an accelerator.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    if broken is not None:
        files = resumed_from / "model.safetensors", resumed_from / "optimizer.pt"
        checkpoint = {"model": safetensors.torch.load(files[0].read_bytes()), "optimizer": torch.load(files[1])}
        spoil(checkpoint, broken, model.state_dict())
        safetensors.torch.save_file(checkpoint["model"], files[0])
        torch.save(checkpoint["optimizer"], files[1])
    if broken == "schedule":
        saved = torch.load(resumed_from / "scheduler.pt")
        torch.save(saved | {"last_epoch": 0}, resumed_from / "scheduler.pt")
    if lost := {"generators": "rng_state.pth", "loss scale": "scaler.pt"}.get(broken):
        (resumed_from / lost).unlink()
    trainer.train(resumed_from and str(resumed_from))
