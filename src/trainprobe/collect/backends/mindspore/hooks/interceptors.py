"""Puts the hooks on MindSpore and takes them off. Those on operators are there only in the steps that need them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from mindspore import _c_expression, nn

from trainprobe.collect.backends.mindspore.hooks.cell_hooks import CellHooks
from trainprobe.collect.backends.mindspore.hooks.compiled import SCALERS
from trainprobe.collect.backends.mindspore.hooks.gradient_hooks import GradientHooks
from trainprobe.collect.backends.mindspore.hooks.operator_hooks import OperatorHooks
from trainprobe.collect.backends.mindspore.hooks.surface import Surface
from trainprobe.collect.backends.mindspore.monitor.hooks import own_hooks
from trainprobe.collect.backends.mindspore.releases import Function, api
from trainprobe.collect.patches import Patches

if TYPE_CHECKING:
    from trainprobe.collect.backends.mindspore.session import Session


class Interceptors:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._cells = CellHooks(session)
        self._gradients = GradientHooks(session)
        self._operators = OperatorHooks(session)
        self._patches = Patches()
        self._surface = Surface(session.gate, self._operators.call)
        self._level: str | None = None
        self._suspended = 0

    def refresh(self, level: str | None) -> None:
        """Make the hooks what the session needs now. With no `level`, operators are left alone."""
        self._level, self._session.gate.thread = level, self._session.thread
        is_wanted = not (self._suspended or self._session.is_finished)
        self._surface.set_level(level if is_wanted else None)
        if not is_wanted:
            self._patches.undo()
        elif not self._patches:
            self._patch()

    def _patch(self) -> None:
        hooked = self._session.gate.hooked
        for owner, name, hook in (
            (nn.Cell, "__call__", self._cells.cell),
            (nn.Cell, "_call_custom_bprop", self._gradients.custom_bprop),
            (api._JitExecutor, "__call__", self._cells.jit),
            (api._PyNativeExecutor, "new_graph", self._gradients.new_graph),
            (api._PyNativeExecutor, "end_graph", self._gradients.end_graph),
            (api._PyNativeExecutor, "grad", self._gradients.grad),
            (getattr(_c_expression, "CommHandle", None), "wait", self._operators.wait),
            *(
                (scaler, name, getattr(self._session.scalers, name))
                for scaler in SCALERS
                for name in ("scale", "unscale", "adjust")
            ),
        ):
            self._patches.wrap(owner, name, functools.partial(hooked, hook))
        if self._session.monitor is not None:
            for owner, name, hook in own_hooks(self._session.monitor):
                self._patches.wrap(owner, name, functools.partial(hooked, hook))
        if Function is not None and isinstance(apply := vars(Function).get("apply"), classmethod):
            self._patches.set(Function, "apply", classmethod(hooked(self._gradients.function, apply.__func__)))

    def suspend(self, by: int) -> None:
        """MindSpore as it is without us, for the compilers, which would read the wrappers."""
        self._suspended += by
        self._session.safely(self.refresh, self._level)
