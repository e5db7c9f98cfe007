"""--dry-run: the layout, and each rank's peak memory as estimated from shapes. It starts and writes nothing."""

from __future__ import annotations

import dataclasses
import math
import os
from dataclasses import astuple, dataclass
from typing import Any

from trainprobe.common.spans import format_spans
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.report.terminal import Screen
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.schema import Config
from trainprobe.train.data.datasets import locate
from trainprobe.train.data.indexed import TokenFile
from trainprobe.train.data.records import Records
from trainprobe.train.layout import Layout
from trainprobe.train.pipeline import passes_in_flight
from trainprobe.train.plan import layout_for, read_config
from trainprobe.train.progress import describe_job, in_units
from trainprobe.train.weights import Shapes, count_values, is_expert, layer_shapes, split_axis, weight_shapes


def dry_run(settings: Settings, world: int | None) -> tuple[list[Finding], dict[str, Any]]:
    """Shows the plan. Returns its warnings, and what `--json` prints of it."""
    config, screen = read_config(settings), Screen(stderr=False)
    with settings.placing_errors():
        layout = layout_for(config, world or _fewest_workers(config))
    chosen = "" if world else ", the fewest that fit the layout; use `--world-size` to plan for more"
    screen.line(("DRY RUN", "bold"), f"  {layout.world} worker{'s' * (layout.world > 1)}{chosen}")
    describe_job(screen, config, layout)
    problems = []
    try:  # a job is often planned on a machine that lacks its data
        with settings.placing_errors():
            _check_data(config, settings.folder)
    except TrainprobeError as error:
        problems.append(str(error))
    if "://" not in (path := config.checkpoint.load_path) and path and not os.path.isdir(os.path.expanduser(path)):
        problems.append(f"`checkpoint.load_path` {path} does not exist")
    for problem in [*settings.remarks, *problems]:
        screen.field("warning", problem, style="yellow")
    screen.line()
    rows, stages, ranks = [], [], layout.world // layout.pp
    for pipeline_rank in range(layout.pp):
        memory = estimate_memory(config, layout, pipeline_rank)
        layers = [layer for stage in layout.stages_of(pipeline_rank) for layer in stage]
        row = {
            "ranks": format_spans(range(pipeline_rank * ranks, (pipeline_rank + 1) * ranks)),
            "layers": format_spans(layers),
        }
        sizes = dataclasses.asdict(memory)
        stages.append(row | {"bytes": {name: round(size) for name, size in (sizes | {"total": memory.total}).items()}})
        sizes["per rank"] = memory.total
        rows.append(row | {name: in_units(size) for name, size in sizes.items()})
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]]
    for cells, style in [(list(rows[0]), "bold"), *((list(row.values()), "") for row in rows)]:
        screen.line(("".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths, strict=True)), style))
    screen.line()
    screen.line(
        ("  This estimate counts only tensors. The framework, communication and fragmentation need more memory.", "dim")
    )
    batch = {"local": layout.local_batch, "accumulation": layout.micro_batches}
    batch |= {"samples": layout.dp * math.prod(batch.values()), "tokens_per_sample": config.source.seq_length}
    weights = count_values(weight_shapes(config.model).values())
    plan = {"workers": layout.world, "layout": {**layout.degrees, "ep": layout.ep}, "weights": weights}
    findings = [Finding("warning", "input-missing", problem) for problem in problems]
    return findings, plan | {"batch": batch, "stages": stages}


def _check_data(config: Config, beside: str) -> None:
    loader = config.train_dataset.dataloader
    if loader.reads_records:
        Records(loader, beside, config.source.seq_length, config.model.vocab_size)
        return
    for place in locate(config.source, beside):
        if isinstance(place, str):
            TokenFile(place)


def _fewest_workers(config: Config) -> int:
    options = config.parallelism
    data = [max(1, options.data_parallel_replicate), max(1, options.data_parallel_shard)]
    ranks = math.prod([*data, options.context_parallel, options.tensor_parallel])
    return math.lcm(ranks, options.expert_parallel) * options.pipeline_parallel


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    copies: float  # of weights: gathered from their shards, or in the compute dtype
    activations: float

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


def estimate_memory(config: Config, layout: Layout, pipeline_rank: int) -> Memory:
    model, stages = config.model, layout.stages_of(pipeline_rank)
    width = 2 if model.compute_dtype == "bfloat16" else 4
    is_first, is_last = pipeline_rank == 0, pipeline_rank == layout.pp - 1
    predicting = model.prediction_layers if is_last else ()
    layers = [layer for stage in (*stages, predicting) for layer in stage]
    embeds = is_first or bool(predicting)
    tables = max(embeds, is_last) if model.tie_word_embeddings else embeds + is_last
    # What FSDP gathers together: each has dense values and experts' values.
    units = [(tables * model.vocab_size * model.hidden_size / layout.tp + is_last * model.hidden_size, 0.0)]
    with_experts = set(model.expert_layers)
    shapes = [layer_shapes(model, layer, layer in with_experts) for layer in layers]
    units += [_layer_values(of_layer, layout) for of_layer in shapes]
    sharded = _sharded(units, layout)
    with_muon = [{n: s for n, s in of_layer.items() if config.optimizer.uses_muon(n, len(s))} for of_layer in shapes]
    state = 2 * sharded - _sharded([_layer_values(of_layer, layout) for of_layer in with_muon], layout)
    sizes = list(map(sum, units))

    copies = gradients = 0.0
    if layout.uses_fsdp:
        is_freed = config.parallelism.frees_weights and layout.pp == 1
        copies = width * (sizes[0] + sum(sorted(sizes[1:])[-2:]) if is_freed else sum(sizes))
        is_whole = layout.micro_batches > 1 and not config.parallelism.reduces_each_micro_batch
        gradients = 4 * (sum(sizes) if is_whole or layout.pp > 1 else max(sizes))
    elif width == 2:
        copies = width * sum(sizes)

    parts = config.recomputed
    kept = [_layer_activations(config, layout, layer in with_experts, parts.get(layer, set())) for layer in layers]
    activations = (
        sum(kept) / len(stages) * passes_in_flight(layout, config.parallelism.pipeline_parallel_schedule, pipeline_rank)
    )
    if parts.keys() & layers:
        activations += _layer_activations(config, layout, bool(with_experts), set())
    if is_last:
        is_gpipe = layout.pp > 1 and config.parallelism.pipeline_parallel_schedule == "gpipe"
        waiting = (layout.micro_batches if is_gpipe else 1) * (1 + len(predicting))
        logits = _tokens(config, layout) * model.vocab_size
        if layout.tp > 1 and config.parallelism.enable_loss_parallel:
            activations += 4 * logits / layout.tp * (waiting + 3)  # log-probabilities, and their gradient's steps
        else:
            activations += width * logits * waiting
    return Memory(4 * sharded, 4 * sharded + gradients, 4 * state, copies, activations)


def _sharded(units: list[tuple[float, float]], layout: Layout) -> float:
    return sum(dense / layout.shards + experts / layout.expert_shards for dense, experts in units)


def _layer_values(shapes: Shapes, layout: Layout) -> tuple[float, float]:
    dense = sum(
        math.prod(s) / (1 if split_axis(name) is None else layout.tp)
        for name, s in shapes.items()
        if not is_expert(name)
    )
    return dense, sum(math.prod(shape) for name, shape in shapes.items() if is_expert(name)) / layout.ep


def _tokens(config: Config, layout: Layout) -> float:
    return layout.local_batch * config.source.seq_length / layout.cp


def _layer_activations(config: Config, layout: Layout, has_experts: bool, recomputed: set[str]) -> float:
    """What one micro-batch leaves in a layer for the backward pass. Experts are taken to share tokens evenly."""
    model, tp = config.model, layout.tp
    width, hidden = 2 if model.compute_dtype == "bfloat16" else 4, model.hidden_size
    own = hidden / (tp if config.parallelism.sequence_parallel else 1)
    if "" in recomputed:
        return _tokens(config, layout) * width * own
    queries, keys = model.num_attention_heads * model.head_size / tp, model.key_value_heads * model.head_size / tp
    gathers = config.parallelism.context_parallel_method == "colossal"
    is_masked = config.source.separates_documents or (gathers and layout.cp > 1)
    seen = (queries if is_masked else keys) * (layout.cp if gathers else 1)
    attention = width * (2 * queries + 2 * seen + is_masked * config.source.seq_length * (1 if gathers else layout.cp))
    attention += 8 * (queries + keys) * model.normalizes_heads
    if model.is_deepseek:  # the latent vectors around their norms, and the heads' outputs without their padding
        attention += (8 + width) * (model.q_lora_rank + model.kv_lora_rank) * own / hidden
        attention += width * model.num_attention_heads * model.v_head_dim / tp
    mlp = 4 * width * model.intermediate_size / tp
    if has_experts:
        mlp = width * model.num_experts_per_tok * (4 * model.moe_intermediate_size + 2 * hidden) / tp
        mlp += 4 * width * model.n_shared_experts * model.moe_intermediate_size / tp
    boundaries = 2 * (8 * own + width * hidden)  # each norm's input and normalised values in float32, and its output
    return _tokens(config, layout) * (
        boundaries + attention * ("self_attn" not in recomputed) + mlp * ("mlp" not in recomputed)
    )
