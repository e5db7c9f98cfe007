"""The calls of one step, and the dataflow between them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from safetensors.torch import save

from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.internals import SITES, undisturbed
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.collect.backends.pytorch.randomness import generator_state
from trainprobe.collect.backends.pytorch.record.directions import Directions
from trainprobe.collect.backends.pytorch.record.gradients import ForwardGraph, Gradients
from trainprobe.collect.backends.pytorch.record.hidden_writes import HiddenWrites, WriteSites
from trainprobe.collect.backends.pytorch.record.tensor_registry import Memory, TensorRegistry
from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.record.recomputation import Originals
from trainprobe.store.folder import Folder
from trainprobe.store.run.schema import CallRow, Kind, Phase, Role

Memories = list[Memory | None]  # of some tensors, where the caller has them already


def _serialise(tensors: dict[str, torch.Tensor]) -> bytes:
    with undisturbed():
        return save(tensors)


class CallGraph(ForwardGraph):
    def __init__(
        self,
        folder: Folder,
        level: str,
        globs: list[str],
        registry: TensorRegistry,
        names: Names,
        guarded: Callable[..., object],
        write_sites: WriteSites,
    ) -> None:
        super().__init__(folder, level, globs, _serialise)
        self.registry = registry
        self.names = names
        self.sites = SITES
        self.gradients = Gradients(self, guarded)
        self.hidden_writes = HiddenWrites(self.calls, registry, write_sites)
        self.directions = Directions(registry)
        self.originals = Originals(self.calls)
        self.reads_unrecorded = False  # the training takes results of a pass that was not recorded
        self.backward_depth = 0
        self.function_depth = 0
        self.device: torch.device | None = None
        self.autocast: str | None = None  # around the whole model
        self.random_mark = generator_state(None)

    def keep(self, number: int, tensor: torch.Tensor) -> None:
        if number < 0 or (row := self.registry.rows[number]).whole or row.role is Role.UNREAD or tensor.is_complex():
            return
        if (values := self.registry.values(tensor)) is None:
            return
        with undisturbed():
            copy = values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            if (scale := self.gradients.scale_of(number)) is not None:
                copy = copy.float() / scale.cpu()
            elif copy.is_floating_point() and copy.element_size() == 1:
                copy = copy.float()
        row.whole = self.whole.add(number, copy, copy.numel() * copy.element_size())

    def is_computed(self, tensor: torch.Tensor) -> bool:
        """False for data on its way into the model. Preparing a batch is not recorded; the batch is."""
        if tensor.requires_grad:
            return True
        memory = self.registry.memory(tensor)
        return memory is not None and (memory.computed or bool(memory.name) or bool(self.names.weight(tensor)))

    def is_unrecorded(self, tensor: torch.Tensor) -> bool:
        return (memory := self.registry.memory(tensor)) is not None and memory.unrecorded

    def mark_unrecorded(self, results: Named, but: Named) -> None:
        """They must not pass for a batch. `but` are the inputs, which a call may hand back unchanged."""
        unchanged = {id(self.registry.memory(tensor)) for _, tensor in but}
        for _, tensor in results:
            if (memory := self.registry.memory(tensor)) is not None and not memory.name and id(memory) not in unchanged:
                memory.unrecorded = memory.computed = True

    def rename(self, names: dict[str, str], roots: dict[str, str]) -> None:
        """Models have exchanged their prefixes. `roots` gives, by its class, the new path of one that had none."""
        for row in self.calls:
            if row.module:
                row.module = names.get(row.module, row.module)
            elif row.parent >= 0:
                row.module = self.calls[row.parent].module
            elif row.kind == Kind.MODULE and not any(self.registry.rows[n].requires_grad for n in row.outputs):
                row.module = roots.get(row.op.rpartition(".")[2], "")
        self.registry.rename(names)

    def resolve(self, tensors: Named, site: Site | None = None, memories: Memories | None = None) -> list[int]:
        """During backward, a tensor that the forward pass did not make stays -1.

        With the reader's `site`, it also looks for what a kernel has written since the last call.
        """
        if self.backward_depth or not self.scopes[-1].has_own_code:
            site = None
        is_suspected = site is not None and self.hidden_writes.is_suspected(site)
        numbers: list[int] = []
        unexplained: list[tuple[int, int]] = []
        for place, (_, tensor) in enumerate(tensors):
            memory = self.registry.memory(tensor) if memories is None else memories[place]
            known, fresh = self.registry.lookup(tensor, memory)
            if memory is not None and memory.unrecorded:
                joins_graph = not self.in_script or any(other.requires_grad for _, other in tensors)
                self.reads_unrecorded |= joins_graph and torch.is_grad_enabled()
                if not fresh:
                    known, fresh = self.registry.add(tensor, memory, Role.CARRIED), True
            if fresh and memory is not None and (memory.is_arriving or memory.is_void):
                pass
            elif not fresh or self.registry.rows[known].role is Role.UNREAD:
                number = self._explain(tensor, memory, known)
                if number < 0:
                    unexplained.append((place, known))
                known = number
            elif site is not None and memory is not None and (is_suspected or memory.is_exposed):
                known = self.read_again(known, tensor, memory, site, self._own_code(site, known))
            numbers.append(known)
        if unexplained:
            named = [tensors[place] for place, _ in unexplained]
            adopted = self._adopt(named, [earlier for _, earlier in unexplained if earlier >= 0])
            for (place, _), number in zip(unexplained, adopted, strict=True):
                numbers[place] = number
        if self.scopes[-1].keeps_tensors:
            for number, (_, tensor) in zip(numbers, tensors, strict=True):
                self.keep(number, tensor)
        return numbers

    def read_again(
        self, number: int, tensor: torch.Tensor, memory: Memory, site: Site, writer: Callable[[], CallRow]
    ) -> int:
        scale = None if number in self.gradients.unscaled else self.gradients.scale_of(number)
        return self.hidden_writes.read_again(number, tensor, memory, site, writer, scale)

    def _own_code(self, site: Site, number: int) -> Callable[[], CallRow]:
        """Makes the row of the code that has run in this module since the last call. It is seldom needed."""
        scope, recent, micro_step = self.scopes[-1], tuple(self.scopes[-1].recent), self.micro_step
        maker = self.registry.rows[number].call
        is_gradient = self.in_script and maker >= 0 and self.calls[maker].phase in (Phase.BACKWARD, Phase.OPTIMIZER)

        def writer() -> CallRow:
            place = scope.path, scope.row, micro_step, *(site if scope.site == NOWHERE else scope.site)
            row = CallRow(Kind.OPAQUE, Phase.OPTIMIZER if is_gradient else Phase.FORWARD, scope.op, *place, scope.args)
            inputs = [*scope.inputs, *((f"recent.{place}", number) for place, number in enumerate(recent))]
            row.input_names, row.inputs = [name for name, _ in inputs], [number for _, number in inputs]
            return row

        return writer

    def _explain(self, tensor: torch.Tensor, memory: Memory | None, earlier: int) -> int:
        """Record a tensor that is a weight, a batch or a rewritten view. -1 if unseen code made it."""
        registry = self.registry
        if self.device is None or self.device.type == "cpu":
            self.device = tensor.device if memory is not None else self.device
        if memory is not None and not memory.views and (freed := self._freed_result(tensor, memory)) >= 0:
            return freed
        if memory is not None and memory.writes and not self.backward_depth:
            row = self.draft(Kind.ALIAS, "memory written in place", self.sites.current())
            row.inputs = [earlier] * (earlier >= 0) + [number for number in memory.writes if number > earlier]
            row.input_names = [f"recent.{place}" for place in range(len(row.inputs))]
            return self.finish(row, [("", tensor)], written=(), fresh=True)[0]
        weight = self.names.weight(tensor) if tensor.is_leaf else None
        if weight is None and memory is not None and memory.name and earlier >= 0 and tensor.is_leaf:
            weight = registry.rows[earlier].role, memory.name  # through .data
        if weight is not None:
            if memory is not None:
                memory.name = weight[1]
            number = registry.add(tensor, memory, weight[0])
            if self.backward_depth and weight[0] is Role.PARAMETER:
                self.originals.gathered_again(number)
            if not tensor.requires_grad:  # the others are read when the optimizer takes them
                registry.add_boundary(number, tensor)
            return number
        if self.backward_depth:
            return -1
        # Also another view of what an earlier step left, but not a view that has been written since.
        is_left = (
            memory is not None
            and earlier < 0
            and all(registry.rows[n].role is Role.CARRIED for n, _ in memory.views.values())
        )
        if memory is not None and memory.computed and is_left and not memory.uninitialised:
            return registry.add(tensor, memory, Role.CARRIED)
        if self.in_script and tensor.grad_fn is None and not self.function_depth:
            if tensor.requires_grad:
                return registry.add(tensor, memory, Role.PARAMETER if tensor.grad is not None else Role.INPUT)
            if memory is None or not memory.computed:
                return registry.add(tensor, memory, Role.INPUT)
        return -1

    def _freed_result(self, tensor: torch.Tensor, memory: Memory) -> int:
        """Megatron gives a pipeline stage's output one unwritten element as its data, and keeps only its graph."""
        if tensor.numel() != 1 or (number := self.gradients.number_of(tensor)) < 0:
            return -1
        if not (memory.is_new or memory.uninitialised or self.registry.rows[number].shape != tensor.shape):
            return -1
        memory.is_void, memory.uninitialised = True, False
        self.registry.bind(tensor, memory, number)
        return number

    def _adopt(self, tensors: Named, earlier: list[int]) -> list[int]:
        """Attribute tensors to the enclosing module's own code, which was seen only at its boundaries."""
        row = self.draft_unseen(self.sites.current, earlier)
        before = self.random_mark
        if self.mark_randomness() != before:
            row.random_state = before
        if not self.sees_calls and self.device is not None and self.device.type != "cpu":
            for _, tensor in tensors:  # the copy that made it was not seen, and may not have landed
                if tensor.is_cpu and not tensor.requires_grad and (memory := self.registry.memory(tensor)) is not None:
                    memory.is_arriving = tensor.is_pinned()
        return self.finish(row, tensors, written=(), fresh=True)

    def mark_randomness(self) -> int:
        self.random_mark = generator_state(self.device)
        return self.random_mark

    def _stays_batch(self, row: CallRow, tensor: torch.Tensor, memory: Memory) -> bool:
        """A model may wrap or edit its batch. The next micro-batch, which is cut from that memory, is still data."""
        if memory.computed or not memory.is_batch or tensor.requires_grad:
            return False
        if self.in_script and row.kind not in (Kind.ALIAS, Kind.OPAQUE):
            return False
        return not tensor.is_floating_point() or torch.is_grad_enabled()  # else it may be a cache

    def finish(
        self,
        row: CallRow,
        outputs: Named,
        *,
        written: tuple[int, ...],
        fresh: bool = False,
        roles: list[Role] | None = None,
        keep: bool = False,
        source: torch.Tensor | None = None,
        memories: Memories | None = None,
    ) -> list[int]:
        """Put a call on the call graph with its outputs, and follow their gradients.

        `written` are the places of outputs that the call changed in place. With `fresh`, every output is
        read again; otherwise one that is a known tensor, unchanged, keeps its number. `source` is what a copy that
        is under way will put into the one output.
        """
        registry = self.registry
        memories = memories or [registry.memory(tensor) for _, tensor in outputs]
        for place in written:
            registry.invalidate(memories[place])
        original = self.originals.find(row, len(outputs), torch.is_grad_enabled()) if self.backward_depth else -1
        if self.backward_depth and original < 0:
            return [-1] * len(outputs)
        index = self.append(row)
        if keep:
            self.kept_calls.add(index)
        numbers = []
        for place, ((name, tensor), memory) in enumerate(zip(outputs, memories, strict=True)):
            number, unchanged = registry.lookup(tensor, memory)
            role = roles[place] if roles else Role.RESULT
            if (fresh and number not in row.outputs) or not unchanged:
                stays_batch = memory is not None and self._stays_batch(row, tensor, memory)
                number = registry.add(tensor, memory, role, index, source)
                if memory is not None and stays_batch:
                    memory.computed = False
            if (place in written or source is not None) and memory is not None:
                memory.written(number)
            if keep or self.scopes[-1].keeps_tensors:
                self.keep(number, tensor if source is None else source)
            row.outputs.append(number)
            row.output_names.append(name)
            if original >= 0:
                # From here on the recomputed tensor stands for the original, and so do its gradients.
                number = self.calls[original].outputs[place]
                registry.bind(tensor, memory, number)
            numbers.append(number)
        if original >= 0:
            row.phase, row.forward, row.parent = Phase.RECOMPUTE, original, -1
            row.inputs, row.input_names = self.calls[original].inputs, self.calls[original].input_names
        else:
            self.originals.add(index)
        self.scopes[-1].recent.extend(numbers)
        self.gradients.follow(original if original >= 0 else index, outputs, numbers)
        return numbers
