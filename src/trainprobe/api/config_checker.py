"""`ConfigChecker`: collecting from inside a training script."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from trainprobe.api.collecting import Location
from trainprobe.collect.config.static import write_static_pack
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError, notify
from trainprobe.formats.settings.files import read_files, without_secrets
from trainprobe.store.config import Setting, unread
from trainprobe.store.pack import DEFAULT_NAME, PackWriter

if TYPE_CHECKING:
    from trainprobe.collect.config.pack_configuration import BasePackConfiguration


_PACKAGES = {"pytorch": "torch", "mindspore": "mindspore"}
_hooks: dict[str, BasePackConfiguration] = {}


class ConfigChecker:
    """Writes a configuration pack for `trainprobe config_check -c`. Create it once the model is built.

    Args:
        model: A module, or a list of modules. Without one, weights and batches are left out.
        shell_path: A launch script or a configuration file to read hyperparameters from, or a list of them.
        output_zip_path: Where to write the pack. The default is `config_check_pack.zip`.
        fmk: "pytorch" or "mindspore". The default is the model's framework.

    For every argument, an empty string means the default.
    """

    def __init__(
        self,
        model: Any = None,
        shell_path: Location | Iterable[Location] | None = None,
        output_zip_path: Location | None = None,
        fmk: str | None = None,
    ) -> None:
        named_framework = _named_framework(fmk)
        writer = PackWriter(os.fspath(output_zip_path or DEFAULT_NAME))
        named = [shell_path] if isinstance(shell_path, str | os.PathLike) else list(shell_path or ())
        paths = [os.fspath(path) for path in named if path]
        model = None if isinstance(model, str) and not model else model
        framework = named_framework or _framework_of(model)
        if model is None and _PACKAGES[framework] not in sys.modules:
            write_static_pack(paths, writer)
            return
        hooks = _open_hooks(framework)
        hooks.start(model, _settings(paths, hooks.collector.redactor), writer)

    @staticmethod
    def apply_patches(fmk: str | None = None) -> None:
        """Track seeds and random calls of the framework `fmk`. Call it before the model is initialised."""
        _open_hooks(_named_framework(fmk) or _framework_of(None)).collector.watch_draws()


def _named_framework(fmk: str | None) -> str:
    name = str(fmk or "").lower()
    if name and name not in _PACKAGES:
        raise TrainprobeError(f"unknown fmk {fmk!r}; pass 'pytorch' or 'mindspore', or leave it out")
    return name


def _framework_of(model: Any) -> str:
    """The model's; with none, PyTorch unless only MindSpore has been imported."""
    first = model[0] if isinstance(model, list | tuple) and model else model
    mindspore = sys.modules.get("mindspore")
    if mindspore is not None and ("torch" not in sys.modules or isinstance(first, mindspore.nn.Cell)):
        return "mindspore"
    return "pytorch"


def _open_hooks(framework: str) -> BasePackConfiguration:
    """The hooks that `apply_patches` set, unless an earlier ConfigChecker has taken them."""
    kind: Callable[[], BasePackConfiguration]
    try:
        if framework == "mindspore":
            from trainprobe.collect.backends.mindspore.config import pack_configuration as mindspore_hooks

            kind = mindspore_hooks.PackConfiguration
        else:
            from trainprobe.collect.backends.pytorch.config import pack_configuration as pytorch_hooks

            kind = pytorch_hooks.PackConfiguration
    except ImportError as error:
        needed = "MindSpore" if framework == "mindspore" else "PyTorch"
        raise TrainprobeError(f"ConfigChecker needs {needed} ({error}); install it in this environment") from error
    hooks = _hooks.get(framework)
    if hooks is not None and hooks.writer is not None:
        hooks.close()
    if hooks is None or not hooks.is_open:
        hooks = _hooks[framework] = kind()
    return hooks


def _settings(paths: list[str], redactor: Redactor) -> list[Setting]:
    """A script that cannot be read must not stop the job."""
    try:
        return read_files(paths, redactor).settings if paths else []
    except Exception as error:
        notify(f"shell_path is left out: {error}")
        return without_secrets([unread("shell_path", str(error))], redactor)
