"""Calling a model again, each time from the same state, and in step with the other ranks."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import random
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from trainprobe.collect.follow.host_generators import read_states, set_states
from trainprobe.collect.follow.models import is_trained
from trainprobe.collect.selfcheck.batch import Batch, Inputs, mapped
from trainprobe.collect.selfcheck.framework import Framework, Refused, Tensor, Values
from trainprobe.collect.selfcheck.layout import Kind
from trainprobe.collect.selfcheck.trace import ModuleKey, Trace, Traced, Tracer
from trainprobe.store.run.schema import Role

_BATCH_NORM = re.compile("BatchNorm|BatchRenorm")
_LOSS = re.compile("(?i)loss|entropy")
_OWN_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclasses.dataclass
class Subject:
    """One of the job's forward passes."""

    batch: Batch
    modes: Callable[[], AbstractContextManager[object]]
    training: dict[int, bool]  # each module's mode
    step: int
    prefix: str = ""
    head: ModuleKey | None = None  # the call whose output the loss pairs with the next tokens
    counted: Values | None = None  # the positions that the loss pairs so


class _Wanted(enum.IntEnum):
    NOTHING = 0
    BASE = 1
    VARIANT = 2


class ModuleState:
    """What a forward pass may change: buffers, and the modules' plain attributes."""

    def __init__(self, framework: Framework, model: Any) -> None:
        self._framework = framework
        modules = [module for module, _ in framework.tree.walk(model).values()]
        self._attributes = [
            (module, name, copy.deepcopy(value) if isinstance(value, _OWN_GENERATORS) else value)
            for module in modules
            for name, value in vars(module).items()
            if name != "training" and self._is_state(value)
        ]
        held: list[tuple[Any, str, Tensor]] = [
            (module, name, value) for module, name, value in self._attributes if framework.is_tensor(value)
        ]
        for module in modules:
            held += [
                (module, name, own) for role, name, own in framework.tree.own_weights(module) if role is Role.BUFFER
            ]
        # One that wants a gradient is a view of a sharded weight, or an activation.
        self.tensors = [
            (module, name, tensor, framework.copy(tensor))
            for module, name, tensor in held
            if not (is_trained(tensor) or framework.array(tensor) is None)
        ]

    def _is_state(self, value: Any) -> bool:
        plain = (int, float, tuple, self._framework.arguments.tensor_type, *_OWN_GENERATORS)
        return value is None or (isinstance(value, plain) and type(value).__name__ != "Parameter")

    def restore(self) -> None:
        for module, name, value in self._attributes:
            # A framework that has since set up an object of its own in that place would set it up twice.
            if vars(module).get(name) is not value and self._is_state(vars(module).get(name)):
                vars(module)[name] = copy.deepcopy(value) if isinstance(value, _OWN_GENERATORS) else value
        self.restore_tensors()

    def restore_tensors(self) -> None:
        for module, name, tensor, values in self.tensors:
            if getattr(module, name, tensor) is not tensor:
                setattr(module, name, tensor)
            if tensor.shape == values.shape:
                self._framework.overwrite(tensor, values)


class Reruns:
    def __init__(self, framework: Framework, subject: Subject, before_pass: Callable[[], None]) -> None:
        self.framework, self.subject, self.batch, self.model = framework, subject, subject.batch, subject.batch.model
        self._before_pass = before_pass
        self._modules = [module for module, _ in framework.tree.walk(self.model).values()]
        self._training = [bool(module.training) for module in self._modules]
        self.has_batch_norm = any(map(_is_batch_norm, self._modules))
        self.evaluates = False  # in every pass, because the model draws from a generator that we cannot set back
        self._state = ModuleState(framework, self.model)
        self._generators, self._host_generators = framework.generators(self.model), read_states()
        self._variant: Inputs | None = None
        self._kept: dict[Hashable, Trace] = {}

    @contextlib.contextmanager
    def together(self, variant: Inputs | None = None) -> Iterator[None]:
        """Every rank enters. One that is done makes passes for as long as another, which may need it, makes them."""
        self._variant = variant
        try:
            yield
        finally:
            while wanted := self.framework.most(_Wanted.NOTHING):
                with contextlib.suppress(Refused), self.subject.modes():
                    if self.framework.is_sharded(self.model):
                        self.call(variant if wanted == _Wanted.VARIANT and variant else self.batch.inputs)

    def uses_running_statistics(self, module: Any) -> bool:
        has_buffers = any(role is Role.BUFFER for role, *_ in self.framework.tree.own_weights(module))
        return has_buffers and _is_batch_norm(module)

    def restore(self) -> None:
        self._state.restore()

    def close(self) -> None:
        for module, is_training in zip(self._modules, self._training, strict=True):
            self.framework.set_training(module, is_training)

    @property
    def has_passed(self) -> bool:
        return bool(self._kept)

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Inside an expert, a token's mask depends on which other tokens went there."""
        kept = self._kept
        self._kept = {key: trace for key, trace in kept.items() if not trace.has_drawn}
        try:
            with self.framework.without_dropout():
                yield
        finally:
            self._kept = kept

    def keep_state(self) -> None:
        """Later passes begin where the last one ended."""
        self._state = ModuleState(self.framework, self.model)

    def call(self, inputs: Inputs, *, evaluates: bool = False, goes_on: bool = False, redraws: bool = False) -> Any:
        """With `goes_on` the state and the inputs are left as they are, since they may hold a cache."""
        self._before_pass()
        if not goes_on:
            self._state.restore()
            inputs = dataclasses.replace(inputs, named=mapped(inputs.named, self._fresh))
        self._set_generators()
        if redraws:
            self.framework.advance_generators()
        for module in self._modules:
            is_off = evaluates or self.evaluates or _is_batch_norm(module)
            self.framework.set_training(module, self.subject.training.get(id(module), False) and not is_off)
        args, kwargs = inputs.split()
        try:
            return self.model(*args, **kwargs)
        except Exception as error:
            raise Refused(type(error).__name__) from error

    def _fresh(self, name: str, value: Any) -> Any:
        return self.framework.copy(value) if self.framework.is_tensor(value) else value

    def _set_generators(self) -> bool:
        has_drawn = not np.array_equal(read_states(), self._host_generators, equal_nan=True)
        set_states(self._host_generators)
        return self._generators() or has_drawn

    def traced(
        self,
        inputs: Inputs | None = None,
        *,
        evaluates: bool = False,
        jitters: bool = False,
        poisons: bool = False,
        goes_on: bool = False,
        redraws: bool = False,
        window: range = range(0),
    ) -> tuple[Trace, Any]:
        """A pass, by default on the job's own batch, and what the model returned."""
        self.framework.most(_Wanted.BASE if inputs is None or inputs is not self._variant else _Wanted.VARIANT)
        inputs = inputs or self.batch.inputs
        tracer = Tracer(self.framework, self.model, inputs.layout, jitters=jitters, window=window)
        with self.subject.modes(), self.framework.observed(tracer, poisons=poisons):
            try:
                result = self.call(inputs, evaluates=evaluates, goes_on=goes_on, redraws=redraws)
            except Refused:
                # The loss may need a context of the job's, such as `loss_parallel`. The logits are enough.
                if goes_on or not any(_LOSS.search(op) for _, op, _ in tracer.trace.operators[-1:]):
                    raise
                result = None
        tracer.trace.has_drawn = self._set_generators()
        return tracer.trace, result

    def base(self, *, evaluates: bool = False, jitters: bool = False) -> Trace:
        key = evaluates or self.evaluates, jitters, self.batch.layout
        if key not in self._kept:
            self._kept[key] = self.traced(evaluates=evaluates, jitters=jitters)[0]
        return self._kept[key]

    def results(self, trace: Trace) -> list[Traced]:
        """What the model's user reads: the logits, or else what it returns, and its last layer's tokens."""
        if self.subject.head is not None and (head := trace.by_key().get((self.subject.head, 0))) is not None:
            return [head]

        views = {call: call.sketch.view for call in trace.calls if call.owner is not None and call.sketch is not None}
        # One number for each token is its loss, which depends on the next token.
        views = {
            call: view
            for call, view in views.items()
            if view.kind is Kind.SAMPLES or (view.kind is Kind.TOKENS and call.sketch and call.sketch.width > 1)
        }
        returned = [call for call in trace.returned if call in views]
        if any(views[call].kind is Kind.TOKENS for call in returned):
            return returned
        by_token = [call for call, view in views.items() if view.kind is Kind.TOKENS and view.is_plain]
        return (returned + by_token[-1:] if self.batch.has_tokens else returned) or [*views][-1:]

    def outputs(self) -> list[Tensor]:
        """Of a pass that builds a graph."""
        return list(filter(self.framework.is_real, self.framework.tensors(self.call(self.batch.inputs))))


def _is_batch_norm(module: Any) -> bool:
    return any(_BATCH_NORM.search(cls.__name__) for cls in type(module).__mro__)
