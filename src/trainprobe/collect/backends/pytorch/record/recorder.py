"""Everything that is recorded in one step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from trainprobe.collect.backends.pytorch.arguments import tensors_in, to_json
from trainprobe.collect.backends.pytorch.fingerprints.arrays import reduced_precision
from trainprobe.collect.backends.pytorch.internals import without_function_modes
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.record.api_calls import ApiCalls
from trainprobe.collect.backends.pytorch.record.backward_calls import BackwardCalls
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.collectives import Collectives
from trainprobe.collect.backends.pytorch.record.hidden_writes import WriteSites
from trainprobe.collect.backends.pytorch.record.module_calls import ModuleCalls
from trainprobe.collect.backends.pytorch.record.no_grad_passes import NoGradPasses
from trainprobe.collect.backends.pytorch.record.shards import Placements
from trainprobe.collect.backends.pytorch.record.tensor_registry import Memory, TensorRegistry
from trainprobe.collect.backends.pytorch.record.updates import Updates
from trainprobe.collect.record.module_gradients import add_module_gradients
from trainprobe.collect.settings import Settings
from trainprobe.replay.signatures import Signatures
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import Kind
from trainprobe.store.steps.tables import write_step

T = TypeVar("T")


class Recorder:
    def __init__(
        self,
        folder: Folder,
        level: str,
        settings: Settings,
        names: Names,
        carried: dict[int, Memory],
        on_failure: Callable[[Exception], None],
        signatures: Signatures | None = None,
        write_sites: WriteSites | None = None,
    ) -> None:
        """`signatures` are those of the earlier steps, for a pre-check."""
        self._signatures = (signatures or Signatures()) if settings.precheck else None
        self._on_failure = on_failure
        self._lock = threading.RLock()  # backward runs a thread per device
        self._open = True
        self.level = level
        self._follows = settings.follow is not None
        self.on_write: Callable[[Callable[[int], int]], None] | None = None  # is told each call's stored number
        self.prechecks = settings.precheck
        registry = TensorRegistry(carried)
        self.call_graph = call_graph = CallGraph(
            folder, level, settings.tensors, registry, names, self.guarded, write_sites or WriteSites()
        )
        self.api = ApiCalls(call_graph, self._signatures)
        self.passes = NoGradPasses(call_graph, settings.budget)
        self.modules = ModuleCalls(call_graph)
        self.backward = BackwardCalls(call_graph, self.api.from_gradients)
        placements = Placements(settings.hints())
        self.updates = Updates(call_graph, placements)
        self.collectives = Collectives(call_graph, placements)
        self.compiled: str | None = None  # the worst `Agreement` of `ROUNDING` and `WRONG`, if a graph was called
        self.ending = contextlib.ExitStack()  # lets go of what the job's autograd graphs would keep alive

    def guarded(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """The one door into the recorder: nothing that goes wrong behind it reaches the job."""
        if not self._open:
            return None
        with self._lock, without_function_modes():
            try:
                self.call_graph.check_size()
                return method(*args, **kwargs)
            except Exception as error:
                self._open = False
                self._on_failure(error)
                return None

    def save(self, name: str, value: Any) -> None:
        call_graph = self.call_graph
        tensors = tensors_in(value, "value")
        row = call_graph.draft(Kind.SAVED, "trainprobe.save", call_graph.sites.current(), to_json({"name": name}))
        row.inputs, row.input_names = call_graph.resolve(tensors), [place for place, _ in tensors]
        for place, (_, tensor) in enumerate(tensors):
            if row.inputs[place] < 0:  # a gradient, saved from a hook
                row.inputs[place] = call_graph.gradients.read(tensor, -1, again=False)
            call_graph.keep(row.inputs[place], tensor)
        call_graph.append(row)

    def has_work(self) -> bool:
        return self.call_graph.has_work()

    def abandon(self) -> None:
        self._open = False
        self.call_graph.gradients.close()
        self.ending.close()

    def release(self) -> None:
        """Its parts refer to each other, so the rows would otherwise wait for a full garbage collection."""
        self.on_write = None
        self.call_graph.calls.clear()
        self.call_graph.registry.release()
        self.call_graph.directions.release()

    def write(self, *, complete: bool) -> None:
        self.abandon()
        call_graph = self.call_graph
        with self._lock, without_function_modes():
            call_graph.whole.flush()
            registry, scaled = call_graph.registry, call_graph.gradients.scaled
            registry.fingerprints.settle()
            scales = {id(scale): float(scale) for scale in {id(s): s for s in scaled.values()}.values()}
            add_module_gradients(call_graph.calls)
            moved = call_graph.hidden_writes.account(scaled, scales)
            for shard in self.updates.shards:
                shard.call = moved(shard.call)
            call_graph.gradients.main.account()
            if self.on_write is not None:
                self.on_write(moved)
            fingerprinted = registry.fingerprints.collect(
                [tensor.fingerprint for tensor in registry.rows],
                registry.boundaries,
                {number: scales[id(scale)] for number, scale in scaled.items()},
            )
        if self._signatures is not None:
            self._signatures.end_step(counts=not self.updates.skipped)
        if self.collectives.unfinished():
            call_graph.notes.add("collectives that nothing waited for in Python were not read")
        device = call_graph.device.type if call_graph.device is not None else "cpu"
        marker = {
            "complete": complete,
            "level": self.level,
            "device": device,
            "autocast": call_graph.autocast,
            "loss_scale": max(scales.values(), default=None),
            "update_skipped": self.updates.skipped,
            "reduced_precision": {family: reduced_precision(device, family) for family in ("matmul", "conv")},
            "module_settings": self.modules.unseen_settings,
            "directions": list(call_graph.directions.samples.items()),
            "notes": sorted(call_graph.notes),
            "unreadable": sorted(call_graph.registry.unreadable),
            "sees_hidden_writes": True,
            "follows": self._follows,
            "compiled": self.compiled,
            "unrecorded": self.passes.left_out(),
            "collectives": self.call_graph.collective_counts(),
            "step_counts": self.updates.step_counts(),
            "generators": call_graph.generators,
        }
        write_step(call_graph.folder, call_graph.calls, registry.rows, fingerprinted, marker, self.updates.shards)
