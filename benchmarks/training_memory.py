"""The memory that opening a data set takes, and --dry-run's estimate beside the tensors that a step really holds."""

import contextlib
import io
import itertools
import tempfile
import time
import tracemalloc

import torch

from benchmarks.training import CASES, configuration
from tests.train.configs import parallel, sparse_corpus
from tests.train.ranks import on_ranks
from trainprobe import Trainer
from trainprobe.train.config.loading import Settings
from trainprobe.train.dry_run import estimate_memory
from trainprobe.train.plan import layout_for, make_plan, read_config

LAYOUTS = [
    ("small", 1, ""),
    ("small", 1, "recompute.mode=full"),
    ("small", 2, ""),
    ("small", 2, "strategy=optim"),
    ("small", 2, "tp=2"),
    ("small", 2, "cp=2"),
    ("small", 2, "pp=2"),
    ("experts", 2, "ep=2"),
    ("deepseek", 1, "model.num_nextn_predict_layers=1"),
    ("deepseek", 2, "ep=2 optimizer.type=Muon"),
]


def resident(kind):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(kind))


def opening(config):
    settings, before = read_config(Settings(config, {})), [resident("RssAnon"), resident("RssFile")]
    tracemalloc.start()
    began = time.perf_counter()
    plan = make_plan(settings, "", 0, 1)
    plan.batches["training"].read(plan.start.position)
    seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
    own, mapped = resident("RssAnon") - before[0], resident("RssFile") - before[1]
    return f"{seconds:.2f} s; MB: {peak / 1e6:.1f} at the peak, {own / 1e6:.1f} kept, {mapped / 1e6:.1f} mapped"


def peak_of_tensors(config, overrides):
    with contextlib.redirect_stdout(io.StringIO()), torch.autograd.profiler.profile(profile_memory=True) as profile:
        Trainer(config, overrides=overrides).train()
    events = sorted(
        (event for event in profile.kineto_results.events() if event.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate(event.nbytes() for event in events))


def main():
    for tokens in (10**8, 10**9, 10**10):
        with tempfile.TemporaryDirectory() as folder:
            config = configuration(folder, CASES["tiny"][0], 1, 4096)
            loader = config["train_dataset"]["dataloader"]
            loader["config"]["data_path"] = ["1", sparse_corpus(f"{folder}/zeros", tokens // 1000, 1000)]
            loader["sizes"] = [tokens // 4200]
            for turn in ("first", "again"):
                print(f"{tokens:,} tokens, {turn}: {on_ranks(1, opening, config)[0]}", flush=True)
    for case, world, layout in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            config = configuration(folder, *CASES[case][:3])
            overrides = parallel(
                f"{layout} training.steps=2 training.global_batch_size=16 checkpoint.enable_save=false"
            )
            settings = read_config(Settings(config, overrides))
            plan = layout_for(settings, world)
            for rank, real in list(enumerate(on_ranks(world, peak_of_tensors, config, overrides)))[: plan.pp]:
                estimate = estimate_memory(settings, plan, rank).total
                print(
                    f"{case}, rank {rank} of {world} {layout}: {real / 1e6:.0f} MB, estimate {estimate / real:.2f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
