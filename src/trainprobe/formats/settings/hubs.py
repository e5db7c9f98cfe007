"""Telling a model or a data set on a hub from a local path. Only the path may differ between two machines."""

from __future__ import annotations

import dataclasses
import os
import re

from trainprobe.formats.settings.arguments import plain_name
from trainprobe.store.config import Setting

_ON_A_HUB = re.compile(r"(hf|ms|modelscope)://|https://(huggingface\.co|hf\.co|(www\.)?modelscope\.cn)/")
_OWNER_AND_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*([@:#][\w.:\[\]%-]+)?")
_USUAL_FOLDER = re.compile(r"(?i)(data|dataset|model|checkpoint|ckpt|output|weight|save|run|config|asset|log|tmp)s?/")
_FILE = re.compile(r"(?i)\.(jsonl?|txt|[ct]sv|parquet|arrow|bin|idx|model|ckpt|pth?|nemo|safetensors|gz|tar|py|ya?ml)$")
_SAYS_LOCAL = re.compile(r"(dirs?|directory|folder|files?|root|home)$|save|output|cache|(^|[_.])(log|out)")
_TAKES_A_NAME = re.compile(r"name_or_path|(model|dataset|tokenizer|pretrain\w*)s?(\.\d+)?([._]path)?$")


def is_on_a_hub(name: str, value: object) -> bool:
    """As `Qwen/Qwen2.5-7B` is, and `gpt2` if the setting names a model."""
    if not isinstance(value, str) or _ON_A_HUB.match(value):
        return isinstance(value, str)
    if _SAYS_LOCAL.search(name := plain_name(name)) or _FILE.search(value) or _USUAL_FOLDER.match(value):
        return False
    is_bare = _TAKES_A_NAME.search(name) and re.fullmatch(r"(?i)(?!none$|null$)[a-z][\w.-]*", value)
    return bool(is_bare or _OWNER_AND_NAME.fullmatch(value))


def mark_local_paths(settings: list[Setting]) -> list[Setting]:
    """A folder that looks like a hub's name gets `./`, since the packs are compared where it may not exist."""
    return [
        dataclasses.replace(setting, value=f"./{setting.value}")
        if is_on_a_hub(setting.name, setting.value) and _is_a_local_input(setting)
        else setting
        for setting in settings
    ]


def _is_a_local_input(setting: Setting) -> bool:
    return ("/" in setting.value or setting.name.endswith("path")) and os.path.isdir(setting.value)
