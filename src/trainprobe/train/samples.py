"""A job's data set, the order of its samples, and what a checkpoint must remember of both."""

from __future__ import annotations

import zlib
from typing import Any

from trainprobe.train.checkpoints.start import Start
from trainprobe.train.config.dataset import LOADER
from trainprobe.train.config.schema import Config
from trainprobe.train.config.section import SettingError
from trainprobe.train.data.batches import Batches, MindFormersBatches
from trainprobe.train.data.cache import Cache
from trainprobe.train.data.datasets import Dataset, build_dataset, open_files
from trainprobe.train.data.records import Records
from trainprobe.train.layout import Layout

PARTS = ("training", "validation", "test")
_MINDFORMERS = "mindformers"
_SEED_OF_MINDFORMERS = 1234


def open_batches(
    config: Config, layout: Layout, start: Start, beside: str, rank: int
) -> tuple[dict[str, Batches], dict[str, Any]]:
    """By part of the split, and the `data` of a checkpoint's index."""
    source, loader = config.source, config.train_dataset.dataloader
    order = _MINDFORMERS if loader.is_of_mindformers else "trainprobe"
    if start.resumed:  # a training keeps the order in which it began
        order = start.resumed.index.data.get("order", "trainprobe")
    is_theirs = order == _MINDFORMERS
    seed = source.seed
    if seed is None:
        seed = _SEED_OF_MINDFORMERS if is_theirs and not loader.reads_records else config.training.seed

    held_out: dict[str, Batches] = {}
    datasets: list[Dataset | Records]
    cache, share = Cache(config.folder(source.path_to_cache, "data_cache")), rank / layout.world
    if loader.reads_records:
        datasets = [records := Records(loader, beside, source.seq_length, config.model.vocab_size)]
        described: dict[str, Any] = {"files": [[len(records)]], "checksums": [records.checksum(cache, share)]}
    else:
        files = open_files(source, beside, config.model.vocab_size, cache, share)
        sizes = _training_sizes(config, start, layout.global_batch)
        datasets = [
            build_dataset(files, source, 0, sizes[0], seed, cache, size)
            for size in (sizes if loader.shuffle else sizes[-1:])
        ]
        for part, size in enumerate((loader.sizes or [])[1:], 1):
            if size:
                samples = build_dataset(files, source, part, size, seed, cache)
                held_out[PARTS[part]] = Batches(samples, source, layout, rank, min(size, len(samples)))
        described = {
            "files": [
                [len(file.lengths), file.token_count, zlib.crc32(file.document(0)[:4096].tobytes())] for file in files
            ],
            "checksums": [file.checksum for file in files],
            "weights": source.weights,
            "split": list(source.split),
            "sizes": sizes[0],
            "grown": sizes[1:],
        }

    *earlier, dataset = datasets
    drops = config.train_dataset.drop_remainder
    if drops and len(dataset) < layout.global_batch:
        problem = f"gives {len(dataset)} samples, fewer than one batch of {layout.global_batch}"
        key, remedy = ("dataset_files", "add data") if loader.reads_records else ("sizes", "increase it")
        raise SettingError(f"{LOADER}.{key}", f"{problem}; {remedy}, or turn `drop_remainder` off")
    shuffle_seed = config.training.seed if is_theirs else seed
    shuffling = (shuffle_seed, tuple(map(len, earlier))) if loader.shuffle else (None, ())
    training = (MindFormersBatches if is_theirs else Batches)(
        dataset, source, layout, rank, len(dataset), drops, *shuffling
    )
    described |= {"global_batch_size": layout.global_batch, "seq_length": source.seq_length}
    return {"training": training, **held_out}, described | {"seed": seed, "shuffle": loader.shuffle, "order": order}


def _training_sizes(config: Config, start: Start, batch: int) -> list[int]:
    """The first size, on which the order depends, and then each that an extension has raised it to."""
    asked = (config.train_dataset.dataloader.sizes or [0])[0]
    data = start.resumed.index.data if start.resumed else {}
    if not isinstance(data.get("sizes"), int) or 0 < asked < data["sizes"]:
        return [asked or config.training.steps * batch]
    sizes = [data["sizes"], *data.get("grown", ())]
    needed = 0 if start.position.epoch else start.position.sample + (config.training.steps - start.step) * batch
    return [*sizes, asked or needed] if (asked or needed) > sizes[-1] else sizes
