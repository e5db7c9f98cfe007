"""--dry-run: the layout and each rank's memory, with nothing started and nothing written."""

from __future__ import annotations

import dataclasses
import math
import os

from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.report.terminal import Screen
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.schema import Config
from trainprobe.train.data.indexed import TokenFile
from trainprobe.train.data.sources import locate
from trainprobe.train.estimate import estimate_memory
from trainprobe.train.plan import layout_for, read_config
from trainprobe.train.progress import describe_job, in_units


def dry_run(settings: Settings, world: int | None) -> None:
    config, screen = read_config(settings), Screen(stderr=False)
    with settings.placing_errors():
        layout = layout_for(config, world or _fewest_workers(config))
    chosen = "" if world else ", the fewest that fit; --world-size plans for more"
    screen.line(("DRY RUN", "bold"), f"  {layout.world} worker{'s' * (layout.world > 1)}{chosen}")
    describe_job(screen, config, layout)
    try:  # a job is often planned on a machine that lacks its data
        with settings.placing_errors():
            for place in locate(config.source, settings.folder):
                if isinstance(place, str):
                    TokenFile(place)
    except TrainprobeError as error:
        screen.field("warning", str(error), style="yellow")
    if "://" not in (path := config.checkpoint.load_path) and path and not os.path.isdir(os.path.expanduser(path)):
        screen.field("warning", f"checkpoint.load_path {path} does not exist", style="yellow")
    screen.line()
    rows, ranks = [], layout.world // layout.pp
    for pipeline_rank in range(layout.pp):
        memory = estimate_memory(config, layout, pipeline_rank)
        layers = [layer for stage in layout.stages_of(pipeline_rank) for layer in stage]
        row = {
            "ranks": format_spans(range(pipeline_rank * ranks, (pipeline_rank + 1) * ranks)),
            "layers": format_spans(layers),
        }
        sizes = dataclasses.asdict(memory) | {"per rank": memory.total}
        rows.append(row | {name: in_units(size) for name, size in sizes.items()})
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]]
    for cells, style in [(list(rows[0]), "bold"), *((list(row.values()), "") for row in rows)]:
        screen.line(("".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths, strict=True)), style))
    screen.line()
    screen.line(("  An estimate of tensors alone: the framework, communication and fragmentation come on top.", "dim"))


def _fewest_workers(config: Config) -> int:
    options = config.parallelism
    data = [max(1, options.data_parallel_replicate), max(1, options.data_parallel_shard)]
    ranks = math.prod([*data, options.context_parallel, options.tensor_parallel])
    return math.lcm(ranks, options.expert_parallel) * options.pipeline_parallel
