"""The way into a job's processes.

`trainprobe.pth` calls `install` in every Python process that has the settings variable. Nothing more
happens until that process imports PyTorch.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trainprobe.collect.settings import ENVIRONMENT_VARIABLE, Settings
from trainprobe.errors import notify

session: Any = None  # the recording of this process, once there is one


def install() -> None:
    if not any(isinstance(finder, _ImportWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportWatcher(os.environ[ENVIRONMENT_VARIABLE]))


def start(settings: Settings) -> None:
    global session
    from trainprobe.collect.pytorch.session import Session

    session = Session(settings)


def stop(*, failed: bool) -> None:
    global session
    finished, session = session, None
    finished.close(failed=failed)


class _ImportWatcher:
    """Starts the session as soon as `import torch` has run, before the script can bind any of its names."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching or session is not None:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            spec.loader = _StartAfterLoading(spec.loader, self._settings)  # type: ignore[assignment]
        return spec


class _StartAfterLoading:
    def __init__(self, loader: Any, settings: str) -> None:
        self._loader = loader
        self._settings = settings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            start(Settings.from_text(self._settings))
        except Exception as error:
            notify(f"cannot attach ({type(error).__name__}: {error}); the job runs unrecorded")
