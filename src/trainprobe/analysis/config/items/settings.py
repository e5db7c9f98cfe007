"""The `hyperparameters` item: scripts and files, Megatron's arguments, optimizers, and the framework's switches."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from trainprobe.analysis.config.items.values import is_a_place, meaning, names_a_place
from trainprobe.analysis.config.rows import Level, Row, differs, shown
from trainprobe.common.redaction import REDACTED
from trainprobe.formats.settings.arguments import PROGRAM, plain_name
from trainprobe.formats.settings.hubs import is_on_a_hub
from trainprobe.store.config import Config, Setting, Source

COLUMNS = ("file_name", "bench_para", "cmp_para", "bench_value", "cmp_value", "matched_with")

_SYNONYMS = (
    "lr learning_rate learningrate base_lr",
    "micro_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu batch_size_per_gpu",
    "global_batch_size train_batch_size",
    "batch_size bs",
    "epochs num_epochs max_epochs num_train_epochs total_epochs",
    "train_iters max_steps",
    "weight_decay wd",
    "clip_grad max_grad_norm gradient_clipping",
    "seq_length seq_len max_seq_length cutoff_len",
    "dropout dropout_rate drop_rate",
    "lr_warmup_iters warmup_steps",
    "lr_warmup_fraction warmup_ratio",
    "adam_eps adam_epsilon",
    "nproc_per_node local_worker_num num_gpus",
)
_FIRST_SYNONYM = {name: names.split()[0] for names in _SYNONYMS for name in names.split()}
_COUNTERPARTS = ({"nccl", "hccl"}, {"cuda", "gpu", "npu", "ascend"}, {"multi_gpu", "multi_npu"})
_NAMES_THE_JOB = re.compile(
    r"(^|[_.])((node|machine|local|global)_rank|rdzv_\w+|standalone|(run|job|exp|experiment|project)_(name|id))$"
    r"|wandb|swanlab|mlflow|tensorboard|report_to"
    r"|(^|\.)((run|job|exp|experiment|project)\.(name|description|notes)|run_tags|(push_to_)?hub_model_id)$"
    r"|^hydra\.(job\.(id|num)|run|sweep|job_logging|hydra_logging)\b"
    # Kubernetes: what a job is called, and on which nodes it runs.
    r"|(^|\.)metadata\.((generate)?name$|namespace$|labels\.|annotations\.)|containers\.\d+\.name$"
    r"|(^|\.)spec\.(nodeselector|nodename|affinity|tolerations|schedulername|priorityclassname)\b"
    r"|spec\.volumes\.\d+\.(?!configmap)"
)
_ONLY_REPORTS = re.compile(
    r"(^|[_.])((log|logging|save|eval|test|exit)_(interval|steps|freq|iters|strategy|level|total_limit|throughput)"
    r"|timeout(_\w+)?|logger|verbose|profil\w+|foreach|fused|capturable|plot_loss|no_save_\w+|overwrite_\w+)$"
)
_NAMES_AN_INPUT = re.compile(
    r"data|model|tokenizer|vocab|merge|load|train_file|pretrain|resume|restore|init_(from|ckpt|check)|adapter|teacher"
)
_LISTS_DEVICES = re.compile(r"(^|[_.])([gn]pu|device)_ids$|^include$|_visible_devices$")
_NUMBERS_A_PLACE = re.compile(r"(^|[_.])(ports?|port_range)$")
UNREAD = "setting-unread"
_WHY = {
    "tf32": "TF32, and Ascend's HF32, round float32 products to about 10 bits.",
    "deterministic": "Without it, kernels may sum in another order on each run.",
    "cudnn.benchmark": "It picks kernels by timing, so the choice differs between runs.",
    "default_dtype": "New tensors and weights take this dtype.",
    "autocast": "It sets the dtype of the forward pass.",
    "attention.": "Attention kernels round differently, and draw different dropout masks.",
    "reduced_precision": "It lets a 16-bit product also sum in 16 bits.",
    "training_mode": "Dropout and batch normalisation act only in training mode.",
}
_WHY_BY_SOURCE = {
    Source.OPTIMIZER: "This is what the optimizer holds at its first step.",
    Source.MEGATRON: "This is what Megatron has after parsing.",
}

Pair = tuple[Setting | None, Setting | None, str]


def compare_settings(bench: Config, cmp: Config) -> list[Row]:
    rows = unread_rows(bench, cmp)
    read = [[setting for setting in config.settings if not setting.is_unread] for config in (bench, cmp)]
    for source in dict.fromkeys(setting.source for setting in [*read[0], *read[1]]):
        ours, theirs = ([setting for setting in side if setting.source == source] for side in read)
        if ours and theirs:
            doubted = [any(s.unresolved and s.name.startswith("$") for s in side) for side in (theirs, ours)]
            files = [{setting.file for setting in side} for side in (ours, theirs)]
            pairs = (pair for pair in _pairs(ours, theirs) if not _is_renamed_file(pair, files))
            rows += [row for pair in pairs if (row := _row(*pair, is_doubted=doubted[pair[0] is None]))]
        else:
            side, is_expected = "bench" if ours else "cmp", bench.is_from_msprobe or cmp.is_from_msprobe
            level: Level = "pass" if is_expected and source in (Source.OPTIMIZER, Source.FRAMEWORK) else "warning"
            message = f"only {side} has the {source} settings, so they were not compared"
            rows.append(Row(level, "not-collected", message, "Collect both in the same way.", {"file_name": source}))
    return rows


def unread_rows(bench: Config, cmp: Config) -> list[Row]:
    found: dict[str, dict[str, Setting]] = collections.defaultdict(dict)
    for side, config in (("bench", bench), ("cmp", cmp)):
        for setting in (setting for setting in config.settings if setting.is_unread):
            found[setting.name][side] = setting
    rows = []
    for name, sides in found.items():
        setting = [*sides.values()][-1]
        message = f"{name} was not read in {' and '.join(sides)}: {setting.unresolved}"
        why = "Run -d where the job starts and add the file that holds these settings, or compare recorded runs."
        cells = {"file_name": setting.file, **{f"{side}_para": name for side in sides}}
        file = setting.file if setting.line else None
        rows.append(Row("warning", UNREAD, message, why, cells, file=file, line=setting.line or None))
    return rows


def _is_renamed_file(pair: Pair, files: list[set[str]]) -> bool:
    """A config under another name, whose settings are compared one by one."""
    names = [os.path.basename(str(setting.value)) for setting in pair[:2] if setting and not setting.unresolved]
    return len(names) == 2 and names[0] in files[0] - files[1] and names[1] in files[1] - files[0]


def _device_counts(setting: Setting) -> list[int]:
    """For each host of `a:0,1@b:0,1`. Empty if it is no list of devices."""
    text = ",".join(map(str, setting.value)) if isinstance(setting.value, list) else str(setting.value)
    hosts = [re.fullmatch(r"(?:[\w.-]+:)?\[?(\d+(?:, ?\d+)*)\]?", host) for host in text.split("@")]
    return [host[1].count(",") + 1 for host in hosts if host] if all(hosts) else []


def _leaf(setting: Setting) -> str:
    return plain_name(setting.name).rpartition(".")[2]


def _pairs(ours: list[Setting], theirs: list[Setting]) -> Iterator[Pair]:
    """By name, then by the last part of a dotted name, then by a synonym. Never by a name that is merely similar."""
    keys: list[tuple[str, Callable[[Setting], Hashable]]] = [
        ("name", lambda setting: (setting.file, plain_name(setting.name))),
        ("name", lambda setting: plain_name(setting.name)),
    ]
    if ours[0].source == Source.SCRIPT:
        keys += [("last name", _leaf), ("synonym", lambda setting: _FIRST_SYNONYM.get(_leaf(setting), id(setting)))]
    for how, key in keys:
        groups: dict[Hashable, tuple[list[Setting], list[Setting]]] = collections.defaultdict(lambda: ([], []))
        for side, settings in enumerate((ours, theirs)):
            for setting in settings:
                groups[key(setting)][side].append(setting)
        ours, theirs = [], []
        for left, right in groups.values():
            count = min(len(left), len(right))
            if how != "name" and not (len(left) == len(right) == 1 and _may_be_one(left[0].name, right[0].name)):
                count = 0
            yield from ((left[n], right[n], how) for n in range(count))
            ours += left[count:]
            theirs += right[count:]
    yield from ((setting, None, "") for setting in ours)
    yield from ((None, setting, "") for setting in theirs)


def _may_be_one(first: str, second: str) -> bool:
    """`lr` may be `optimizer.lr`, but `actor.lr` is not `critic.lr`."""
    parents = sorted((plain_name(name).split(".")[:-1] for name in (first, second)), key=len)
    return set(parents[0]) <= set(parents[1])


def _row(ours: Setting | None, theirs: Setting | None, how: str, *, is_doubted: bool) -> Row | None:
    if (judged := _judge(ours, theirs, is_doubted=is_doubted)) is None:
        return None
    setting = theirs or ours
    assert setting is not None
    names = [side.name if side else None for side in (ours, theirs)]
    values = [
        side and ("null" if side.value is None and not side.unresolved else side.value) for side in (ours, theirs)
    ]
    label = " / ".join(dict.fromkeys(filter(None, names)))
    code, message = "setting-differs", differs(label, values[0], values[1])
    if reasons := [side.unresolved for side in (ours, theirs) if side and side.unresolved]:
        sides = " and ".join(name for name, side in (("bench", ours), ("cmp", theirs)) if side and side.unresolved)
        code, message = "setting-unresolved", f"{label} is unresolved in {sides}: {reasons[0]}"
    cells = dict(zip(COLUMNS, (setting.file, *names, *values, how), strict=True))
    file = setting.file if setting.line else None
    return Row(judged[0], code, message, judged[1], cells, file=file, line=setting.line or None)


def _judge(ours: Setting | None, theirs: Setting | None, *, is_doubted: bool) -> tuple[Level, str] | None:
    """None if there is nothing to say."""
    given = [setting for setting in (ours, theirs) if setting is not None]
    name = re.sub(r"^(command|document) \d+: | #\d+", "", plain_name(given[-1].name))
    is_resolved = not any(setting.unresolved for setting in given)
    if len(given) == 2 and is_resolved:
        if meaning(given[0].value) == meaning(given[1].value):
            earlier = [[meaning(value) for value in setting.overridden] for setting in given]
            if earlier[0] != earlier[1] and all(earlier) and not names_a_place(name):
                before = " and ".join(shown(setting.overridden) for setting in given)
                return "warning", f"It is given more than once; before its last value come {before}."
            return ("pass", "It is a secret, so it was not compared.") if given[0].value == REDACTED else None
        words = {str(setting.value).lower().partition(":")[0] for setting in given}
        if any(words <= counterparts for counterparts in _COUNTERPARTS):
            return "pass", "They are counterparts."
        if _LISTS_DEVICES.search(name) and _device_counts(given[0]) == _device_counts(given[1]) != []:
            return "pass", "It names as many devices."
    if given[-1].name == PROGRAM and len(given) == 2:
        return "warning", "Another program may train in another way; its code is not compared."
    if given[-1].name == PROGRAM or _NAMES_THE_JOB.search(name):
        return "pass", "It only names the job."
    if (place := _judge_place(name, given)) is not None:
        return place
    if not is_resolved:
        return "warning", "Only running the script would tell. Collect with ConfigChecker or `trainprobe record`."
    if name == "job.array":
        return "warning", "The program may choose its settings by the task's number."
    if name == "rank":
        return "warning", "It may be the node's number, which may differ, or the rank of LoRA, which may not."
    if _ONLY_REPORTS.search(name):
        return "warning", "It does not change what is computed, beyond rounding."
    why = _WHY_BY_SOURCE.get(given[0].source, "")
    if given[0].source == Source.FRAMEWORK:
        why = next((reason for part, reason in _WHY.items() if part in name), "")
    if len(given) == 2:
        return "error", why
    if given[0].source != Source.SCRIPT:
        return "warning" if given[0].value else "pass", "Only one side's release or device has this setting."
    if given[0].value is True and not is_doubted:
        return "error", "Only one side turns it on."
    return "warning", "The other side uses its default, which is not known here."


def _judge_place(name: str, given: list[Setting]) -> tuple[Level, str] | None:
    items = [_items(setting) for setting in given]
    everything = [item for values in items for item in values]
    is_input = bool(_NAMES_AN_INPUT.search(name)) and not re.search(r"save|output|cache|log", name)
    if not (names_a_place(name) or (any if is_input else all)(map(is_a_place, everything))):
        return None
    # `drop_path` is a rate, and a data blend is paths with weights between them.
    numbers = [[m for item in values if not isinstance(m := meaning(item), str | tuple)] for values in items]
    if any(meaning(item) in ("True", "False") for item in everything) or (
        numbers[0] != (numbers[1] if numbers[1:] else []) and not _NUMBERS_A_PLACE.search(name)
    ):
        return None
    on_hubs = [[item for item in values if is_on_a_hub(name, item)] for values in items]
    if len(items) == 2 and all(on_hubs) and on_hubs[0] != on_hubs[1]:
        return "error", "It names another model or data set on a hub. Only a local path may differ; write it with `./`."
    ends = [[os.path.basename(str(item).rstrip("/")) for item in values] for values in items]
    if is_input and any(setting.unresolved and "$" in "".join(end) for setting, end in zip(given, ends, strict=True)):
        return None
    if (is_input or any(on_hubs)) and (len(ends) == 1 or ends[0] != ends[1]):
        return "warning", "Paths may differ, but these do not end in the same name. Check that they hold the same."
    return "pass", "It says where something is."


def _items(setting: Setting) -> list[Any]:
    """A list may be written in one word, as `0.3 /a 0.7 /b` or `[/a,/b]`."""
    values = setting.value if isinstance(setting.value, list) else [setting.value]
    is_text = len(values) == 1 and isinstance(values[0], str) and not setting.unresolved
    return re.findall(r"[^\s,\[\]'\"]+", values[0]) or values if is_text else values
