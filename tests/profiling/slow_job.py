"""Training jobs with one slowdown each, and the fix for it: slow_job.py CASE [--fixed] [--steps N]

The last line of rank 0 is the mean time of a step from step 5 on, in milliseconds.
"""

import argparse
import gc
import json
import math
import os
import time

import torch
import torch.distributed as dist
from torch import nn

RANKS = {"straggler": 4, "collectives": 2, "pipeline": 2, "tuned_ddp": 2}


def mlp(width=512, depth=4):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())))


def stepper(model, inputs, before_update=lambda: None, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **(options or {"fused": True}))

    def step(batch=inputs):
        loss = model(batch).square().mean()
        loss.backward()
        before_update()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


class SlowDisk(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.008)  # planted: loader
        return torch.full((64, 512), index / 10_000)


def loader(fixed):
    batches = iter(torch.utils.data.DataLoader(SlowDisk(), batch_size=8, num_workers=4 if fixed else 0))
    step = stepper(mlp(), None)
    return lambda: step(next(batches))


class Throttled(nn.Module):
    def forward(self, x):
        time.sleep(0.1)  # planted: straggler
        return x


def straggler(fixed):
    model = nn.Sequential(mlp(256, 2), Throttled() if dist.get_rank() == 2 and not fixed else nn.Identity())
    return stepper(nn.parallel.DistributedDataParallel(model), torch.randn(256, 256))


class ManyWeights(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.body = mlp()
        self.extra = nn.ParameterList(torch.randn(width) for _ in range(count))

    def forward(self, x):
        return self.body(x) + torch.stack(list(self.extra)).mean()


def optimizer(fixed):
    return stepper(ManyWeights(600, 256), torch.randn(256, 512), **({"fused": True} if fixed else {"foreach": False}))


def optimizer_large(fixed):
    return stepper(mlp(1024, 12), torch.randn(16, 1024), **({"fused": True} if fixed else {"foreach": False}))


def collectives(fixed):
    model = ManyWeights(300, 64)

    def average():
        gradients = [weight.grad for weight in model.extra]
        if fixed:
            dist.all_reduce(flat := torch.cat(gradients))
            torch._foreach_copy_(gradients, flat.split(64))
        for gradient in [] if fixed else gradients:
            dist.all_reduce(gradient)  # planted: collectives

    return stepper(model, torch.randn(256, 512), average)


def collector(fixed):
    index = [[number] for number in range(300_000)]
    step = stepper(mlp(), torch.randn(512, 512))
    if fixed:
        gc.freeze()

    def step_and_collect():
        gc.collect()  # planted: collector
        return step() + 0 * len(index)

    return step_and_collect


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.project = fused, nn.Linear(128, 3 * 128)
        self.register_buffer("future", torch.ones(1024, 1024, dtype=torch.bool).triu(1))

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        if self.fused:
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        scores = (q @ k.transpose(-1, -2) / math.sqrt(32)).masked_fill(self.future, -math.inf)  # planted: attention
        return scores.softmax(-1) @ v


def attention(fixed):
    return stepper(nn.Sequential(mlp(128, 2), Attention(fixed)), torch.randn(2, 1024, 128))


def recompilation(fixed):
    torch._dynamo.config.cache_size_limit = 1000
    model = mlp()
    step = stepper(torch.compile(model, backend="aot_eager", dynamic=False), None)
    lengths = iter(range(400, 512))

    def step_with_new_length():
        batch = torch.randn(next(lengths), 512)
        return step(nn.functional.pad(batch, (0, 0, 0, 512 - len(batch))) if fixed else batch)

    return step_with_new_length


class RowByRow(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        if self.fixed:
            return (x - x.mean(1, keepdim=True)).tanh() * 2
        return torch.stack([(row - row.mean()).tanh() * 2 for row in x.unbind()])  # planted: tiny_operators


def tiny_operators(fixed):
    return stepper(nn.Sequential(mlp(), RowByRow(fixed)), torch.randn(512, 512))


def logging(fixed):
    step = stepper(mlp(), torch.randn(512, 512))
    history = [{"step": number, "loss": number / 7} for number in range(40_000)]

    def step_and_log():
        with open(os.devnull, "w") as file:
            file.write(json.dumps(history[-1:] if fixed else history))  # planted: logging
        return step()

    return step_and_log


def pipeline(fixed):
    model, rank, count = mlp(), dist.get_rank(), 8 if fixed else 1
    update = torch.optim.AdamW(model.parameters(), fused=True)
    parts = torch.randn(2048, 512).chunk(count)

    def first_stage():
        outputs = [(out := model(part), dist.isend(out.detach(), 1)) for part in parts]
        for output, sending in outputs:
            sending.wait()
            dist.recv(gradient := torch.empty_like(output), 1)  # planted: pipeline
            output.backward(gradient)
        return output.mean()

    def last_stage():
        sendings = []
        for part in parts:
            dist.recv(hidden := torch.empty_like(part), 0)  # planted: pipeline
            (loss := model(hidden.requires_grad_()).square().mean()).backward()
            sendings.append(dist.isend(hidden.grad, 0))
        for sending in sendings:
            sending.wait()
        return loss

    def step():
        loss = last_stage() if rank else first_stage()
        update.step()
        update.zero_grad()
        return loss

    return step


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def tuned(fixed):
    return stepper(transformer(), torch.randn(8, 128, 256))


def tuned_ddp(fixed):
    return stepper(nn.parallel.DistributedDataParallel(transformer(), bucket_cap_mb=2), torch.randn(8, 128, 256))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("case")
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--steps", type=int, default=11)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.case in RANKS:
        dist.init_process_group("gloo")
    step, moments = globals()[arguments.case](arguments.fixed), []
    for _ in range(arguments.steps):
        loss = step()
        moments.append(time.perf_counter())
    if os.environ.get("RANK", "0") == "0":
        print(loss.item().hex())
        print((moments[-1] - moments[4]) / (len(moments) - 5) * 1000)
    if arguments.case in RANKS:
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits


if __name__ == "__main__":
    main()
