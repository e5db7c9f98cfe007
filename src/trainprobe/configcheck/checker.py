"""`ConfigChecker`: collecting from inside a training script."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trainprobe.configcheck.static import write_static_pack
from trainprobe.errors import TrainprobeError, notify
from trainprobe.hyperparameters.files import read_files, without_secrets
from trainprobe.redaction import Redactor
from trainprobe.store.config import Setting
from trainprobe.store.pack import DEFAULT_NAME, PackWriter

if TYPE_CHECKING:
    from trainprobe.collect.pytorch.pack_configuration import PackConfiguration

Location = str | os.PathLike[str]

_hooks: PackConfiguration | None = None


class ConfigChecker:
    """Writes a configuration pack for `trainprobe config_check -c`. Create it once the model is built.

    `model` is a module or a list of them; without one, weights and batches are left out. `shell_path` is a launch
    script, a YAML or JSON file, or a list of them. An empty string stands for the default, in every argument.
    """

    def __init__(
        self,
        model: Any = None,
        shell_path: Location | Iterable[Location] | None = None,
        output_zip_path: Location | None = None,
        fmk: str | None = None,
    ) -> None:
        _check_framework(fmk)
        writer = PackWriter(os.fspath(output_zip_path or DEFAULT_NAME))
        named = [shell_path] if isinstance(shell_path, str | os.PathLike) else list(shell_path or ())
        paths = [os.fspath(path) for path in named if path]
        model = None if isinstance(model, str) and not model else model
        if model is None and "torch" not in sys.modules:
            write_static_pack(paths, writer)
            return
        hooks = _open_hooks()
        hooks.start(model, _settings(paths, hooks.collector.redactor), writer)

    @staticmethod
    def apply_patches(fmk: str | None = None) -> None:
        """Follow seeds and random calls from here on. Call it first, so that the model's initialisation is seen."""
        _check_framework(fmk)
        _open_hooks().collector.watch_draws()


def _check_framework(fmk: str | None) -> None:
    name = str(fmk or "pytorch").lower()
    if name == "mindspore":
        raise TrainprobeError("ConfigChecker does not support MindSpore; use `trainprobe config_check -d`")
    if name != "pytorch":
        raise TrainprobeError(f"unknown fmk {fmk!r}; pass 'pytorch', or leave it out")


def _open_hooks() -> PackConfiguration:
    """The hooks that `apply_patches` set, unless an earlier ConfigChecker has taken them."""
    global _hooks
    try:
        from trainprobe.collect.pytorch.pack_configuration import PackConfiguration
    except ImportError as error:
        raise TrainprobeError(f"ConfigChecker needs PyTorch ({error}); install it in this environment") from error
    if _hooks is not None and _hooks.writer is not None:
        _hooks.close()
    if _hooks is None or not _hooks.is_open:
        _hooks = PackConfiguration()
    return _hooks


def _settings(paths: list[str], redactor: Redactor) -> list[Setting]:
    """A script that cannot be read must not stop the job."""
    try:
        return read_files(paths, redactor).settings if paths else []
    except Exception as error:
        notify(f"shell_path is left out: {error}")
        return without_secrets([Setting("shell_path", None, unresolved=str(error))], redactor)
