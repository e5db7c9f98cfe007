"""Everything that is recorded in one step.

MindSpore runs operators on threads of its own, and a look at a result waits for all of them. So calls are queued
with their tensors, and put on the call graph many at a time: always before anything is written in place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import mindspore
from mindspore import Tensor

from trainprobe.collect.backends.mindspore.cells import cell_settings
from trainprobe.collect.backends.mindspore.config.switches import reduced_precision
from trainprobe.collect.backends.mindspore.hooks.graphs import Contents
from trainprobe.collect.backends.mindspore.internals import synchronise
from trainprobe.collect.backends.mindspore.names import Names, is_wrapper, walk
from trainprobe.collect.backends.mindspore.operators import Operator, draws
from trainprobe.collect.backends.mindspore.randomness import is_dropout_off, seed_hash
from trainprobe.collect.backends.mindspore.record.backward_calls import BackwardCalls
from trainprobe.collect.backends.mindspore.record.call_graph import CallGraph
from trainprobe.collect.backends.mindspore.record.collectives import Collectives
from trainprobe.collect.backends.mindspore.record.loss_scales import LossScales, scalar_in, scale_in
from trainprobe.collect.backends.mindspore.record.tensor_registry import TensorRegistry
from trainprobe.collect.backends.mindspore.record.updates import Updates
from trainprobe.collect.backends.mindspore.values import current_device, tensors_in
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.arguments import Named, to_json
from trainprobe.collect.record.module_gradients import add_module_gradients
from trainprobe.collect.settings import Settings
from trainprobe.replay.signatures import Signatures
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import COMPILED, CallRow, Kind, Phase, Role
from trainprobe.store.steps.tables import write_step

T = TypeVar("T")
_HELD_ELEMENTS = 1 << 23  # about as many are kept alive by the queue
_QUEUE_LENGTHS = (8, 512)
_KEEPS_FLOAT32 = re.compile("(?i)batch_?norm|cast$|half$|float16$|type")


@dataclasses.dataclass(slots=True)
class Pending:
    """A call between its start and its place on the call graph."""

    operator: Operator
    site: Site
    tensors: Named
    values: dict[str, Any]
    kind: str = Kind.API
    row: CallRow | None = None  # once its inputs have been read
    written: Named = dataclasses.field(default_factory=list)
    replay: dict[str, Any] | None = None
    is_kept: bool = False


class Recorder:
    def __init__(
        self,
        folder: Folder,
        level: str,
        settings: Settings,
        names: Names,
        carried: dict[int, weakref.ref[Tensor]],
        on_failure: Callable[[Exception], None],
        signatures: Signatures | None = None,
    ) -> None:
        """`signatures` are those of the earlier steps, for a pre-check."""
        self._signatures = (signatures or Signatures()) if settings.precheck else None
        self._on_failure = on_failure
        self._queue: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._limit = _QUEUE_LENGTHS[0]
        self.is_open = True
        self.is_cut_short = False
        self.jobs_error: Exception | None = None
        self.is_working = False  # its own calls of MindSpore are not the job's
        self.level = level
        self.on_write: Callable[[], None] | None = None
        self._follows = settings.follow is not None
        self.micro_step = 0
        self._unseen_settings: dict[str, dict[str, Any]] = {}  # by path, of the cells inside graphs
        self.call_graph = CallGraph(folder, level, settings.tensors, TensorRegistry(carried), names, self.later)
        self.backward = BackwardCalls(self.call_graph)
        self.updates = Updates(self.call_graph, self.backward.returned)
        self.loss_scales = LossScales(self.call_graph)
        self.collectives = Collectives(self.call_graph)

    def later(self, method: Callable[..., object], *args: Any) -> None:
        if self.is_open:
            self._queue.append((method, args))
            # Waiting for the device could wait for a collective whose counterpart has yet to be sent.
            if len(self._queue) >= self._limit and not self.collectives.unfinished:
                self.now(lambda: None)

    def now(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """After all that is queued. Every change to the call graph goes through here, so no error reaches the job."""
        if not self.is_open or self.is_working:
            return None
        self.is_working = True
        try:
            self._catch_up()
            return method(*args, **kwargs) if self.is_open else None
        except _JobsOwnError as error:
            self.jobs_error = error.args[0]
            raise error.args[0] from None
        except Exception as error:
            self.abandon()
            self._on_failure(error)
            return None
        finally:
            self.is_working = False

    def _catch_up(self) -> None:
        self.call_graph.check_size()
        queue, self._queue, before = self._queue, [], self.call_graph.registry.elements
        try:
            if not self.collectives.unfinished:
                synchronise()
        except Exception as error:
            self._play(queue)
            raise _JobsOwnError(error) from None
        self._play(queue)
        if len(queue) >= self._limit:
            fitting = _HELD_ELEMENTS * len(queue) // max(1, self.call_graph.registry.elements - before)
            self._limit = max(_QUEUE_LENGTHS[0], min(fitting, 4 * self._limit, _QUEUE_LENGTHS[1]))

    def _play(self, queue: list[tuple[Callable[..., object], tuple[Any, ...]]]) -> None:
        try:
            for method, args in queue:
                method(*args)
        except Exception as error:
            if "C++ Call Stack" not in str(error):
                raise
            # The result of an operator that failed cannot be read. What came before it is still worth writing.
            self.call_graph.notes.add("a step is recorded only up to an operator that failed")
            self.is_cut_short = True
            self.abandon()

    def start_call(self, pending: Pending) -> None:
        """Early, for a call that is about to write to its inputs."""
        call_graph = self.call_graph
        if pending.row is None and (pending.kind != Kind.API or not call_graph.is_data(pending.tensors)):
            row = call_graph.draft(pending.kind, pending.operator.name, pending.site, to_json(pending.values))
            call_graph.read(row, [] if pending.operator.allocates else pending.tensors)
            pending.row = row
            if pending.replay is not None:
                row.replay = to_json(pending.replay)
                pending.is_kept = self._keep_if_distinct(row, pending.tensors)

    def _keep_if_distinct(self, row: CallRow, tensors: Named) -> bool:
        call_graph, registry = self.call_graph, self.call_graph.registry
        if self._signatures is None:
            return False
        # An evaluation must not stand for training, whose gradients are to be checked too.
        trains = call_graph.gradients.has_graph, bool(call_graph.gradients.in_function)
        inputs = (
            (found.dtype, found.shape, found.requires_grad) for found in map(registry.rows.__getitem__, row.inputs)
        )
        magnitudes, size = list(map(registry.largest, row.inputs)), sum(tensor.size for _, tensor in tensors)
        if not self._signatures.admit((row.op, row.replay, trains, *inputs), magnitudes, size):
            return False
        for number, (_, tensor) in zip(row.inputs, tensors, strict=True):
            call_graph.keep(number, tensor)
        return True

    def finish_call(self, pending: Pending, results: Named) -> None:
        call_graph, operator = self.call_graph, pending.operator
        if call_graph.in_script and self.loss_scales.absorbs(operator.name, pending.tensors, pending.values, results):
            return
        if not pending.written:
            self.start_call(pending)
        if (row := pending.row) is None or operator.allocates:
            for _, tensor in pending.written:
                call_graph.registry.forget(tensor)
            for _, tensor in results if row is not None else ():
                call_graph.registry.add(tensor, Role.UNREAD, requires_grad=False)
            return
        # An operator that writes in place returns its target, though perhaps as another object.
        outputs = [
            (
                name,
                next((target for _, target in pending.written if call_graph.registry.is_same(result, target)), result),
            )
            for name, result in results
        ]
        outputs += [named for named in pending.written if not any(named[1] is output for _, output in outputs)]
        if draws(operator, pending.values):
            row.random_state = seed_hash()
        source = next((call_graph.from_gradients[n] for n in row.inputs if n in call_graph.from_gradients), None)
        if source is not None and call_graph.in_script:
            row.phase = Phase.OPTIMIZER  # clipping and the like
        numbers = call_graph.finish(row, outputs, pending.tensors, pending.written, keep=pending.is_kept)
        if pending.replay is not None and (narrowed := self._narrowed_to(row, operator)):
            row.replay = to_json({**pending.replay, "autocast": narrowed})
        if operator.rectifies and numbers and call_graph.registry.rows[numbers[0]].requires_grad:
            call_graph.registry.add_signs(numbers[0], outputs[0][1])
        if source is not None and row.phase == Phase.OPTIMIZER:
            call_graph.from_gradients |= dict.fromkeys(numbers, source)

    def _narrowed_to(self, row: CallRow, operator: Operator) -> str | None:
        """Under `to_float` and mixed precision, an operator casts its inputs out of sight. Its result tells."""
        rows = self.call_graph.registry.rows
        if not row.outputs or (dtype := rows[row.outputs[0]].dtype) not in ("float16", "bfloat16"):
            return None
        takes_both = operator.only_converts or _KEEPS_FLOAT32.search(operator.name)
        return dtype if not takes_both and any(rows[number].dtype == "float32" for number in row.inputs) else None

    def finish_function(self, pending: Pending, results: Named) -> None:
        """The calls inside a custom function were seen, but its gradient is its own."""
        call_graph, row = self.call_graph, pending.row
        call_graph.gradients.in_function -= 1
        if row is None or not results:
            return
        for place, (_, tensor) in enumerate(results):
            if (entry := call_graph.registry.entry(tensor)) is not None and entry.number not in row.inputs:
                row.inputs.append(entry.number)
                row.input_names.append(f"result.{place}")
        call_graph.finish(row, results, pending.tensors, fresh=True, keep=pending.is_kept)

    def start_compiled(self, pending: Pending, contents: Contents) -> None:
        self.start_call(pending)
        for cell, _ in (found for model in contents.models for found in walk(model).values()):
            if not is_wrapper(cell) and (path := self.call_graph.names.path(cell, search=False)) is not None:
                self._unseen_settings.setdefault(path, cell_settings(cell))
        for optimizer in contents.optimizers:
            self.updates.before(optimizer, None, pending.site)

    def finish_compiled(self, pending: Pending, contents: Contents, results: Named, sens: Any) -> Named:
        """Returns the results that are no gradients."""
        call_graph, row, weights = self.call_graph, pending.row, contents.differentiated
        assert row is not None
        call_graph.notes.add(COMPILED)
        gradients = results[len(results) - len(weights) :] if 0 < len(weights) <= len(results) else []
        pairs = [(weight, gradient) for weight, (_, gradient) in zip(weights, gradients, strict=False)]
        results = results[: len(results) - len(pairs)]
        if any(cell.training and may_draw(cell) for model in contents.models for _, cell in model.cells_and_names()):
            row.random_state = seed_hash()
        index = len(call_graph.calls)
        # A gradient function that names a scaler returns the loss, which comes first, and the gradients scaled.
        scale = (scalar_in(contents.scales[0]) if contents.scales and weights else None) or 1.0
        call_graph.finish(row, results, pending.tensors)
        if scale != 1 and results and (loss := call_graph.registry.entry(results[0][1])) is not None:
            call_graph.registry.divide(loss, scale)
        if pairs:
            self.backward.note_scale(scale * scale_in(sens))
            self.backward.unseen(index, pairs)
            self.backward.record_gradients(pairs, pending.site)
        for _, weight in pending.tensors:
            if isinstance(weight, mindspore.Parameter) and not weight.requires_grad:
                self._read_again(weight, index)
        return results

    def _read_again(self, weight: Tensor, graph: int) -> None:
        """The graph may have written it. A frozen matrix is too large to read twice, and is no statistic."""
        registry, (role, name) = self.call_graph.registry, self.call_graph.names.weight(weight) or (None, "")
        registry.forget(weight)
        if name and (role is Role.BUFFER or weight.ndim < 2):
            registry.add(weight, Role.RESULT, graph, name, requires_grad=False)
            registry.forget(weight)

    def note_batch(self, tensors: Named) -> None:
        """What a gradient function is given. In graph mode, that is all that is seen of the batch."""
        if self.call_graph.is_data(tensors):
            self.call_graph.resolve(tensors)

    def save(self, name: str, value: Any, site: Site) -> None:
        call_graph, tensors = self.call_graph, tensors_in(value, "value")
        row = call_graph.draft(Kind.SAVED, "trainprobe.save", site, to_json({"name": name}))
        call_graph.read(row, tensors)
        for number, (_, tensor) in zip(row.inputs, tensors, strict=True):
            call_graph.keep(number, tensor)
        call_graph.append(row)

    def has_work(self) -> bool:
        with contextlib.suppress(Exception):  # the job's last operator may have failed
            self.now(lambda: None)
        return (self.is_open or self.is_cut_short) and self.call_graph.has_work()

    def abandon(self) -> None:
        self.is_open = False
        self._queue.clear()
        self.call_graph.gradients.end_graph()

    def write(self, *, complete: bool) -> None:
        self.abandon()
        call_graph = self.call_graph
        call_graph.whole.flush()
        add_module_gradients(call_graph.calls)
        if self.on_write is not None:
            self.on_write()
        if self._signatures is not None:
            self._signatures.end_step(counts=not self.updates.skipped)
        if self.collectives.unfinished:
            call_graph.notes.add("collectives that nothing waited for in Python were not read")
        marker = {
            "complete": complete and not self.is_cut_short,
            "level": self.level,
            "device": current_device().type,
            "autocast": None,
            "loss_scale": self.backward.largest_scale,
            "update_skipped": self.updates.skipped,
            "reduced_precision": {family: reduced_precision(family) for family in ("matmul", "conv")},
            "notes": sorted(call_graph.notes),
            "module_settings": self._unseen_settings,
            "collectives": call_graph.collective_counts(),
            "step_counts": self.updates.step_counts,
            "generators": call_graph.generators,
            "follows": self._follows,
        }
        registry = call_graph.registry
        write_step(call_graph.folder, call_graph.calls, registry.rows, registry.collect(), marker)


class _JobsOwnError(Exception):
    """An operator of the job failed on MindSpore's threads. It is raised once, at the next wait, which was ours."""


def may_draw(cell: Any) -> bool:
    return "Dropout" in type(cell).__name__ and getattr(cell, "p", None) != 0 and not is_dropout_off()
