"""MindSpore's tensors, models and ranks, as the checks need them. Their arithmetic is NumPy's, on the host."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, communication, nn, ops

from trainprobe.collect.backends.mindspore import internals
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks import surface
from trainprobe.collect.backends.mindspore.hooks.gate import Gate
from trainprobe.collect.backends.mindspore.names import TREE
from trainprobe.collect.backends.mindspore.values import ARGUMENTS, is_readable, to_numpy
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.selfcheck.framework import Framework, Observer, Refused, Values
from trainprobe.store.run.schema import Role


class MindSpore(Framework):
    tree, arguments, sites, arrays = TREE, ARGUMENTS, SITES, np

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._communicates = False  # a pass of ours has

    def array(self, tensor: Tensor) -> Values | None:
        return to_numpy(tensor) if is_readable(tensor) and "complex" not in self.dtype(tensor) else None

    def widened(self, array: Values) -> Values:
        return array.astype(np.float32)

    def constant(self, values: Values, beside: Values) -> Values:
        return values

    def to_host(self, array: Values) -> Values:
        return np.array(array)

    def like(self, values: Values, tensor: Tensor) -> Tensor:
        return Tensor(np.array(values, order="C")).astype(tensor.dtype)

    def copy(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        if (values := self.array(tensor)) is None:
            return tensor
        return Tensor(np.array(values, order="C")).astype(getattr(mindspore, dtype) if dtype else tensor.dtype)

    def overwrite(self, tensor: Tensor, source: Tensor) -> None:
        if isinstance(tensor, Parameter):
            tensor.set_data(self.copy(source))
        elif not np.array_equal(to_numpy(tensor), to_numpy(source)):
            tensor.assign_value(self.copy(source))

    def share_memory(self, one: Tensor, other: Tensor) -> bool:
        return False

    @contextlib.contextmanager
    def unseen(self, *, keeps_modes: bool = False) -> Iterator[None]:
        with self._gate.mute(), np.errstate(all="ignore"):
            yield

    def noise(self, tensor: Tensor, seed: int) -> Tensor:
        dtype = np.float64 if tensor.dtype == mindspore.float64 else np.float32
        return Tensor(np.asarray(np.random.default_rng(seed).standard_normal(tensor.shape), dtype))

    def on_gradient(self, tensor: Tensor, callback: Callable[[Tensor], object]) -> bool:
        def arrived(gradient: Tensor) -> None:
            callback(gradient)

        if has_graph := internals.is_differentiating() and internals.node_of(tensor) is not None:
            tensor.register_hook(arrived)
        return has_graph

    def forward_of(self, model: nn.Cell) -> Callable[..., Any]:
        construct: Callable[..., Any] = model.construct
        return construct

    def modes(self, model: nn.Cell) -> Callable[[], AbstractContextManager[object]]:
        return contextlib.nullcontext  # mixed precision belongs to the cells

    def generators(self, model: nn.Cell) -> Callable[[], bool]:
        state = internals.generator_state()

        def set_back() -> bool:
            has_drawn = internals.generator_state() != state
            internals.set_generator_state(state)
            return has_drawn

        return set_back

    def advance_generators(self) -> None:
        with self.unseen():
            mindspore.mint.rand(1)

    def without_dropout(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()  # it is off in all reruns

    def set_training(self, module: nn.Cell, is_on: bool) -> None:
        module.training = is_on

    @contextlib.contextmanager
    def observed(self, observer: Observer, *, poisons: bool) -> Iterator[None]:
        gate = self._gate

        def cell_called(call: Call, run: Run) -> Any:
            return run() if gate.muted else observer.module_called(call.args[0], (call.args[1:], call.kwargs), run)

        def operator_called(call: Call, run: Run) -> Any:
            if internals.jit_context() or (operator := surface.describe(call)) is None:
                return run()
            self._communicates |= bool(operator.collective)
            if gate.muted:
                return run()

            def made() -> Any:
                with gate.mute():
                    result = run()
                    is_poisoned = poisons and operator.allocates and self.is_real(result)
                    return self.like(np.full(result.shape, np.nan), result) if is_poisoned else result

            return observer.operator_called(operator.name, (call.args, call.kwargs), made)

        with Subscriptions() as subscriptions:
            subscriptions.around(internals.CELL_CALL, cell_called)
            for hook in surface.HOOKS_BY_LEVEL["api"]:
                subscriptions.around(hook, operator_called)
            yield

    def gradients(self, model: nn.Cell, forward: Callable[[], list[Tensor]]) -> Iterator[tuple[str, Tensor]]:
        named = TREE.named_weights(model)
        weights = {name: own for role, name, own in named if role is Role.PARAMETER and own.requires_grad}

        def total() -> Tensor:
            return sum((own.astype(mindspore.float32) * self.noise(own, 0)).sum() for own in forward())

        try:
            return zip(weights, mindspore.grad(total, None, list(weights.values()))(), strict=True)
        except Exception as error:
            raise Refused(type(error).__name__) from error

    @contextlib.contextmanager
    def reloaded(self, holder: nn.Cell) -> Iterator[None]:
        try:
            with tempfile.TemporaryDirectory(prefix="trainprobe-") as folder:
                mindspore.save_checkpoint(holder, path := os.path.join(folder, "state.ckpt"))
                yield
                mindspore.load_param_into_net(holder, mindspore.load_checkpoint(path))
        except Exception as error:
            raise Refused(type(error).__name__) from error

    def most(self, number: int) -> int:
        if not communication.GlobalComm.INITED:
            return int(number)
        # The CPU's back end can only add.
        votes = np.zeros(communication.get_group_size(), np.float32)
        votes[communication.get_rank()] = number
        return int(ops.AllReduce()(Tensor(votes)).asnumpy().max())

    def is_sharded(self, model: nn.Cell) -> bool:
        return self._communicates
