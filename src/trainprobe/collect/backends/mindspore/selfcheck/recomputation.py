"""A recomputed cell must give the result of its first run. The recorder sees no call inside a backward pass."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from mindspore import Tensor

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.selfcheck.framework import Framework
from trainprobe.collect.selfcheck.layout import NO_LAYOUT, Sketch, sketch
from trainprobe.numerics.dtypes import facts
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_FLOOR, _SPACINGS = 1e-4, 5.0  # kernels that add in no fixed order repeat themselves only this well


@dataclasses.dataclass
class _Block:
    """One call of a block that will be recomputed."""

    module: str
    first: dict[int, list[Sketch | None]] = dataclasses.field(default_factory=dict)  # by the id of what returned them
    left: dict[int, Iterator[Sketch | None]] | None = None  # of those, while it is recomputed


class Recomputation:
    """Watches the job's own passes, since dropout is off in the reruns.

    Args:
        guarded: Calls a method of ours unseen, and keeps its errors from the job.
        path: Gives a cell's path.
        caller: Gives the path of the cell that is being called.
    """

    def __init__(
        self, framework: Framework, guarded: Callable[..., None], path: Callable[[Any], str], caller: Callable[[], str]
    ) -> None:
        self._framework, self._guarded, self._path, self._caller = framework, guarded, path, caller
        self._running: list[_Block] = []
        self._waiting: dict[int, list[_Block]] = {}  # by the id of a reentrant block's cell; the last is repeated first
        self._entering: Any = None  # such a cell, just before its first run
        self._backward_depth = 0
        self.outcome = Outcome(Check.RECOMPUTED, Status.SKIPPED, "nothing is recomputed outside compiled code")

    def subscribe(self, subscriptions: Subscriptions) -> None:
        """Not through the gate, which is closed in a backward pass."""
        subscriptions.around(internals.CELL_CALL, self._cell_called)
        subscriptions.around(internals.RECOMPUTATION, self._block_called)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._backward_depth += 1
        try:
            yield
        finally:
            self._backward_depth -= 1

    def _block_called(self, call: Call, run: Run) -> Any:
        function, *others = call.args
        block, has_run = _Block(self._caller()), False

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            is_repeat, has_run = has_run, True
            return self._run_block(block, lambda: function(*args, **kwargs), is_repeat=is_repeat)

        with internals.recomputing_to_the_end():
            return call.function(watched, *others, **call.kwargs)

    def _cell_called(self, call: Call, run: Run) -> Any:
        cell = call.args[0]
        if internals.jit_context():
            return run()
        if (inner := internals.reentrant_block(cell)) is not None:
            self._entering = inner
            return run()
        if cell is self._entering:
            self._entering, block = None, _Block(self._caller())
            self._waiting.setdefault(id(cell), []).append(block)
            return self._run_block(block, run, is_repeat=False)
        if self._backward_depth and self._waiting.get(id(cell)):
            return self._run_block(self._waiting[id(cell)].pop(), run, is_repeat=True)
        result = run()
        for block in reversed(self._running):
            self._guarded(self._returned, block, cell, result)
            if block.left is not None:  # a repetition is no part of the blocks around it
                break
        return result

    def _run_block(self, block: _Block, run: Run, *, is_repeat: bool) -> Any:
        block.left = {key: iter(own) for key, own in block.first.items()} if is_repeat else None
        self._running.append(block)
        try:
            result = run()
        finally:
            self._running.pop()
        self._guarded(self._returned, block, None, result)
        return result

    def _returned(self, block: _Block, cell: Any, result: Any) -> None:
        """`cell` is None for the block's own result."""
        for tensor in filter(self._framework.is_real, self._framework.tensors(result)):
            with internals.no_grad():  # a call of ours must not save a tensor among the block's
                found = sketch(self._framework, tensor, NO_LAYOUT)
            if block.left is None:
                block.first.setdefault(id(cell), []).append(found)
            elif (first := next(block.left.get(id(cell), iter(())), None)) and found:
                self._judge(block, cell, tensor, first, found)

    def _judge(self, block: _Block, cell: Any, tensor: Tensor, first: Sketch, again: Sketch) -> None:
        if self.outcome.status is Status.FAILED:
            return
        size = max(first.norms.item(), again.norms.item(), 1e-30)
        error = float(np.linalg.norm(first.projections - again.projections)) / size
        if not error > max(_FLOOR, _SPACINGS * facts(self._framework.dtype(tensor)).spacing):
            message = "each recomputed cell gives the result of its forward pass"
            self.outcome = Outcome(Check.RECOMPUTED, Status.PASSED, message)
            return
        message = "a cell gives another result when it is recomputed for the backward pass"
        module, op = (block.module, "construct") if cell is None else (self._path(cell), type(cell).__name__)
        place = module, op, *self._framework.sites.current()
        self.outcome = Outcome(Check.RECOMPUTED, Status.FAILED, message, "recomputation-differs", *place, error)
