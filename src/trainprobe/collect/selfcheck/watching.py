"""What the checks need from the job's own steps: its models, their batches, and what the loss counts."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Callable
from typing import Any

from trainprobe.collect.callsite import NOWHERE
from trainprobe.collect.selfcheck.batch import Batch
from trainprobe.collect.selfcheck.framework import Framework, Tensor
from trainprobe.collect.selfcheck.losses import MicroBatch, Targets, shift_of, transposed, watch_logits
from trainprobe.collect.selfcheck.reruns import ModuleState, Subject
from trainprobe.collect.selfcheck.trace import ModuleKey
from trainprobe.collect.selfcheck.tying import check_tying
from trainprobe.store.run.selfcheck import Outcome

_KEPT = 8  # batches of one model
_MODELS = 4
_PRODUCTS = re.compile(r"(?i).*\.(linear|dense|_*matmul(ext)?_*|mm|einsum)")
_WITH_LOGITS = re.compile(r"(?i).*(cross_?entropy|nll_?loss).*")
_LOSSES = re.compile(r"(?i).*\.((mse|l1|smooth_l1|huber)_?loss|binary_cross_entropy(_with_logits)?)")


@dataclasses.dataclass
class Model:
    root: Any
    prefix: str
    size: int
    tying: Outcome
    start: ModuleState | None = None  # after its first pass
    trains: bool = False
    subjects: list[tuple[Subject, MicroBatch]] = dataclasses.field(default_factory=list)

    def richest(self) -> Subject:
        """The batch to which the most checks apply."""

        def richness(subject: Subject) -> tuple[object, ...]:
            batch = subject.batch
            return subject.counted is not None, batch.documents is not None, not batch.real.all(), batch.layout.rows > 1

        for subject, micro_batch in self.subjects:
            _read_targets(subject, micro_batch)
        return max((subject for subject, _ in self.subjects), key=richness)


class Watch:
    def __init__(self, framework: Framework, guarded: Callable[..., Any]) -> None:
        self._framework, self._guarded = framework, guarded
        self._models: dict[int, Model] = {}
        self.micro_batches: list[MicroBatch] = []
        self.backward = 0, NOWHERE  # the latest call's number, and its place
        self._current: MicroBatch | None = None
        self._batch: Batch | None = None  # of that one
        self._inside: Model | None = None
        self._paths: dict[int, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._heads: dict[int, tuple[weakref.ref[Any], list[ModuleKey]]] = {}  # by the id of logits that are watched

    def models(self) -> list[Model]:
        """The largest first. Those that only infer count if none is trained."""
        models = [model for model in self._models.values() if model.subjects]
        models = [model for model in models if model.trains] or models
        return sorted(models, key=lambda model: -model.size)[:_MODELS]

    def pass_starts(self, root: Any, prefix: str, call: tuple[Any, Any], step: int, *, trains: bool) -> None:
        framework = self._framework
        if id(root) not in self._models:
            size = sum(math.prod(weight.shape) for weight in framework.tree.parameters(root))
            self._models[id(root)] = Model(root, prefix, size, check_tying(framework, root))
        model = self._models[id(root)]
        if trains and not model.trains:
            model.trains, model.subjects = True, []
        if (not trains and model.subjects) or (batch := Batch(framework, root, *call)).main is None:
            return
        modules = framework.tree.walk(root)
        self._inside, self._paths = model, {key: path for key, (_, path) in modules.items()}
        self._counts.clear()
        current, is_kept = self._current, len(model.subjects) < _KEPT
        # A script may call its model's parts one by one, the head last.
        if current is None or batch.has_tokens or current.model == id(root) or not trains:
            current, self._batch, self._heads = MicroBatch(step, id(root), batch if is_kept else None), batch, {}
            self._current = current if trains else None
            self.micro_batches += [current] * trains
        if is_kept:
            training = {key: bool(module.training) for key, (module, _) in modules.items()}
            model.subjects.append((Subject(batch, framework.modes(root), training, step, prefix), current))

    def module_ended(self, module: Any, given: Any, result: Any) -> None:
        framework, model, batch = self._framework, self._inside, self._batch
        if model is None or batch is None or (path := self._paths.get(id(module))) is None:
            return
        key, is_root, inputs = (path, self._counts[path]), module is model.root, framework.tensors(given)
        self._counts[path] += 1
        takes_tokens = inputs and not framework.is_real(inputs[0]) and math.prod(inputs[0].shape) == batch.real.size
        if takes_tokens and batch.has_tokens:
            batch.vocabularies |= {own.shape[0] for *_, own in framework.tree.own_weights(module) if own.ndim == 2}
        for place, tensor in enumerate(framework.tensors(result)[: None if is_root else 1]):
            if is_root or tensor.shape[-1:] in [(size,) for size in batch.vocabularies]:
                self._watch(tensor, *[key] * (not place and not is_root))
        if is_root:
            self._inside, model.start = None, model.start or ModuleState(framework, module)

    @property
    def is_training(self) -> bool:
        """A pass that builds a graph is under way."""
        return self._current is not None

    def wants_operator(self, name: str) -> bool:
        return self.is_training and _is_watched(name)

    def operator_ended(self, name: str, given: Any, result: Any) -> None:
        framework, current, batch = self._framework, self._current, self._batch
        if current is None or batch is None or not framework.is_tensor(result):
            return
        if _PRODUCTS.fullmatch(name) and result.shape[-1:] in [(size,) for size in batch.vocabularies]:
            self._watch(result)
        elif not _PRODUCTS.fullmatch(name):
            current.loss = current.loss or (name, framework.sites.current())
            is_sum = any(isinstance(own, str) and own == "sum" for own in (*given[0], *given[1].values()))
            if _LOSSES.fullmatch(name) and math.prod(result.shape) == 1 and not is_sum:
                count = math.prod(framework.tensors(given)[0].shape)
                framework.on_gradient(result, functools.partial(self._guarded, self._mean_arrived, current, count))

    def _mean_arrived(self, micro_batch: MicroBatch, count: int, gradient: Tensor) -> None:
        micro_batch.mean, micro_batch.backward = (count, float(gradient) / count), self.backward

    def _watch(self, tensor: Tensor, *head: ModuleKey) -> None:
        current, batch = self._current, self._batch
        if current is None or batch is None or not self._framework.is_real(tensor):
            return
        heads: list[ModuleKey] = []

        def found(targets: Targets) -> None:
            targets.head, current.backward = next(iter(heads), None), self.backward
            current.heads.append(targets)

        if id(tensor) in self._heads and self._heads[id(tensor)][0]() is tensor:
            heads = self._heads[id(tensor)][1]
        elif watch_logits(self._framework, tensor, batch.layout, found, self._guarded):
            self._heads[id(tensor)] = weakref.ref(tensor), heads
        heads += head if self._inside is not None and self._inside.root is batch.model else ()

    def backward_starts(self) -> None:
        self.backward = self.backward[0] + 1, self._framework.sites.current()
        self._current = self._batch = self._inside = None


@functools.cache
def _is_watched(operator: str) -> bool:
    return any(kind.fullmatch(operator) for kind in (_PRODUCTS, _WITH_LOGITS, _LOSSES))


def _read_targets(subject: Subject, micro_batch: MicroBatch) -> None:
    """A loss that pairs positions with later tokens tells that the model is causal, and which axis is time."""
    batch = micro_batch.batch
    if batch is None or not batch.has_tokens:
        return
    if not batch.is_time_major and all(shift_of(head, batch) in (None, 0) for head in micro_batch.heads):
        batch.set_time_major(True)
        if any(shift_of(transposed(head), batch) not in (None, 0) for head in micro_batch.heads):
            micro_batch.heads = list(map(transposed, micro_batch.heads))
        else:
            batch.set_time_major(False)
    ahead = [(shift, head) for head in reversed(micro_batch.heads) if (shift := shift_of(head, batch) or 0) > 0]
    if ahead and batch.is_time_major:
        subject.batch.set_time_major(subject.batch.layout.length is not None)
    if ahead and subject.batch.layout == batch.layout:
        head = min(ahead, key=lambda pair: (pair[0], pair[1].head is None))[1]
        subject.counted, subject.head = head.weights != 0, head.head if subject.batch is batch else None
