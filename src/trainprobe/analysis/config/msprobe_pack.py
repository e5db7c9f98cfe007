"""Reading the packs that msprobe writes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from trainprobe.common.decoding import decode
from trainprobe.common.redaction import MAX_SOURCE_CHARACTERS, Redactor
from trainprobe.formats.settings.documents import flatten
from trainprobe.formats.settings.files import without_secrets
from trainprobe.store.config import Config, Draw, MicroStep, Setting, Source, TensorSummary, package_name

_SETTINGS = {
    "hyperparameters/hyperparameters_static.json": Source.SCRIPT,
    "hyperparameters/hyperparameters_dynamic.json": Source.MEGATRON,
}
_TENSORS = re.compile(r"(dataset|weights)/step(\d{1,6})/rank(\d{1,9})/\w+\.json")
_FRAME = re.compile(r"(?s)File (.*?), line (\d+), in [^,]*, ?(.*)")
_WRAPPERS = re.compile(r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def read_msprobe_pack(members: dict[str, bytes]) -> dict[int, Config]:
    """msprobe keeps secrets as they are, so the members that may hold one are replaced by redacted ones."""
    first = Config()
    ranks = {0: first}
    variables = {name: str(value) for name, value in json.loads(members.get("env", b"{}")).items()}
    redactor = Redactor(variables)
    if "env" in members:
        first.variables = {name: redactor.variable(name, value) for name, value in variables.items()}
        members["env"] = json.dumps(first.variables, indent=1).encode()
    if "pip" in members:
        lines = [line.partition("=") for line in decode(members["pip"]).splitlines() if "=" in line]
        first.packages = {package_name(name): version.strip("= ") for name, _, version in reversed(lines)}
    for name in _SETTINGS.keys() & members.keys():
        settings = without_secrets(list(_settings(json.loads(members[name]), _SETTINGS[name])), redactor)
        members[name] = json.dumps({setting.name: setting.value for setting in settings}, indent=1).encode()
        first.settings += settings

    def micro_step(rank: str, step: int) -> MicroStep:
        steps = ranks.setdefault(int(rank), Config(int(rank))).micro_steps
        if step > len(members):
            raise ValueError(f"step {step} is out of range")
        steps += [MicroStep() for _ in range(step + 1 - len(steps))]
        return steps[step]

    for name, data in members.items():
        if match := _TENSORS.fullmatch(name):
            found = dict(_tensors(json.loads(data), ""))
            if match[1] == "dataset":
                micro_step(match[3], int(match[2])).batch = found
            else:
                micro_step(match[3], int(match[2])).weights = {_WRAPPERS.sub("", n): t for n, t in found.items()}
        elif match := re.fullmatch(r"random/rank(\d{1,9})\.json", name):
            micro_step(match[1], 0).draws = list(_draws(json.loads(data), redactor))
    return ranks


def _settings(content: dict[str, Any], source: str) -> Iterator[Setting]:
    for name, value in content.items():
        if isinstance(value, dict) and value.get("description") == "duplicate_value":
            value = value["values"][-1]
        for setting in flatten(value, name):
            setting.source, setting.file = source, "msprobe"
            if source == Source.SCRIPT and isinstance(setting.value, str) and re.search(r"\$[\w{(]|`", setting.value):
                setting.unresolved = "msprobe did not expand it"
            yield setting


def _tensors(content: Any, name: str) -> Iterator[tuple[str, TensorSummary]]:
    if isinstance(content, dict) and content.keys() == {"max", "min", "mean", "norm"}:
        yield name, TensorSummary(**{key: float(value) for key, value in content.items()})  # type: ignore[arg-type]
    elif isinstance(content, dict):
        for key, item in content.items():
            yield from _tensors(item, f"{name}.{key}" if name else key)


def _draws(content: dict[str, Any], redactor: Redactor) -> Iterator[Draw]:
    for op, entries in content.items():
        for entry in entries:
            frames = [match for frame in entry["stack"] if (match := _FRAME.fullmatch(frame))]
            own = [frame for frame in frames if not re.search(r"/(torch|msprobe)/", frame[1])] or frames
            file, line, code = own[-1].groups() if own else ("", "0", "")
            name = re.sub(r"^np\.", "numpy.", op)
            yield Draw(name, file, int(line), redactor.code(code)[:MAX_SOURCE_CHARACTERS], int(entry["count"]))
