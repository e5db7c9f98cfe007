"""GPT-2 and ResNet at any size, and their peak by the allocator's own count."""

import json
import tempfile

import torch
import transformers
from torch.utils.checkpoint import checkpoint


def gpt2(tokens=512, **size):
    config = transformers.GPT2Config(use_cache=False, **size)
    return transformers.GPT2LMHeadModel(config), lambda: dict.fromkeys(
        ("input_ids", "labels"), torch.randint(config.vocab_size, (max(1, tokens // 512), min(tokens, 512)))
    )


def resnet(images=8, side=224, **size):
    """ResNet-50, unless `size` says otherwise."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **size))
    return model, lambda: {"pixel_values": torch.randn(images, 3, side, side), "labels": torch.randint(1000, (images,))}


def recompute(model, pattern):
    from trainprobe.common.module_paths import in_any_layer

    for name, module in model.named_modules():
        if in_any_layer(name) == pattern:
            module.forward = lambda *a, run=module.forward, **k: checkpoint(run, *a, use_reentrant=False, **k)


def train(build, steps=2, recomputed=None):
    torch.manual_seed(0)
    model, batch = build()
    recompute(model, recomputed)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(steps):
        loss = model(**batch()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def allocators_peak(run):
    """From the events in torch.profiler's own trace file."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = [event for event in json.load(trace)["traceEvents"] if event["name"] == "[memory]"]
    first = min(events, key=lambda event: event["ts"])["args"]
    return max(event["args"]["Total Allocated"] for event in events) - (first["Total Allocated"] - first["Bytes"])
