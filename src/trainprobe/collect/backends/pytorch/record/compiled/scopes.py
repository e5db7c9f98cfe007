"""The module calls inside compiled code, which no hook of ours is told of."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.names import uncompiled
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.callsite import NOWHERE, CallSites, Site
from trainprobe.collect.record.call_graph import Scope


class _GivenSite(CallSites):
    """The stack holds no frame of the code that a graph was made from."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def shown_name(self, filename: str) -> str:
        return internals.SITES.shown_name(filename)

    def current(self, wrappers: tuple[CodeType, ...] = ()) -> Site:
        return internals.SITES.current() if self._site == NOWHERE else self._site


class Scopes:
    """Inside one call of a compiled `module` or function, which `frame` makes."""

    def __init__(self, recorder: Recorder, module: Module | None, frame: FrameType) -> None:
        self._recorder, self._call_graph = recorder, recorder.call_graph
        self._outer, self._boundary = self._call_graph.scopes[-1], id(frame)
        self._modules = [None if module is None else uncompiled(module)]
        self._frames: list[tuple[FrameType, Scope | None]] = []  # of the modules that a graph break lies in

    @contextlib.contextmanager
    def at(self, site: Site) -> Iterator[None]:
        earlier, self._call_graph.sites = self._call_graph.sites, _GivenSite(site)
        try:
            yield
        finally:
            self._call_graph.sites = earlier

    def enter(self, module: Any, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope | None:
        if not isinstance(module, Module) or (module := uncompiled(module)) is self._modules[-1]:
            return None
        call_graph = self._call_graph
        call_graph.names.path(module, search=self._modules[-1] is None and not call_graph.backward_depth)
        with self.at(site):
            scope = self._recorder.modules.enter(module, args, kwargs, sealed=False)
        if scope is not None:
            self._modules.append(module)
            self._recorder.modules.unseen_settings.pop(scope.path, None)
        return scope

    def leave(self, scope: Scope | None, result: Any) -> None:
        if scope is None:
            return
        self._modules.pop()
        self._recorder.modules.leave(scope, result, knows_dropout=False)
        if result is None:
            self._call_graph.scopes[-1].recent.extend(scope.recent)

    def graph_is_seen(self) -> None:
        """Unseen code now has only a part of the weights, and its autograd nodes tell which of the trained ones."""
        if torch.is_grad_enabled():
            frozen = [(name, weight) for name, weight in self._outer.weights() if not weight.requires_grad]
            self._outer.weights = lambda: frozen

    def follow(self, frame: FrameType | None, given: Sequence[Any] = ()) -> None:
        """Open the modules that `frame` is called from. `given` may hold results of code that ran between graphs."""
        frames: list[FrameType] = []
        while frame is not None and id(frame) != self._boundary:
            if frame.f_code.co_name == internals.CALL_METHOD:
                frames.insert(0, frame)
            frame = frame.f_back
        while [own for own, _ in self._frames] != frames[: len(self._frames)]:
            self.leave(self._frames.pop()[1], None)
        for frame in frames[len(self._frames) :]:
            own = frame.f_locals
            scope = self.enter(own.get("self"), _caller(frame), own.get("args", ()), own.get("kwargs", {}))
            self._frames.append((frame, scope))
        self._call_graph.resolve([named for named in tensors_in(list(given)) if named[1].grad_fn is not None])

    def close(self, result: Any) -> None:
        while self._frames:
            self.leave(self._frames.pop()[1], None)
        self._call_graph.resolve(tensors_in(result), self._outer.site)


def _caller(frame: FrameType | None) -> Site:
    while frame is not None:
        if name := internals.SITES.shown_name(frame.f_code.co_filename):
            return name, frame.f_lineno or 0
        frame = frame.f_back
    return NOWHERE
