"""Recording the calls of PyTorch's Python API and of custom autograd functions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainprobe.collect.backends.pytorch import arguments
from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.internals import can_observe, undisturbed, version
from trainprobe.collect.backends.pytorch.operators import Operator
from trainprobe.collect.backends.pytorch.record import quantised
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.backends.pytorch.record.forms import Form, form_of
from trainprobe.collect.backends.pytorch.record.tensor_registry import Memory, local
from trainprobe.collect.callsite import Site
from trainprobe.replay.signatures import Signatures
from trainprobe.store.run.schema import HIDDEN_FP8, CallRow, Kind, Phase, Role


@dataclasses.dataclass(slots=True)
class Pending:
    """A call between its start and its return."""

    operator: Operator
    row: CallRow
    tensors: Named
    memories: list[Memory | None]
    versions: list[int]
    unread: list[int]  # the places of inputs in uninitialised memory
    form: Form
    random_state: int = 0
    calls_before: int = 0
    first_original: int = 0  # where the calls lie that a checkpoint will repeat
    is_kept: bool = False
    elements: Sequence[tuple[str, bool]] = ()  # of lists: replay text, is kept
    late_replay: str = ""  # for a call on memory that may be uninitialised


# For a call that is not recorded, but whose results take over a mark from its inputs.
Passing = Callable[[Named], None]

_function_operator = functools.lru_cache(maxsize=1024)(Operator)


class ApiCalls:
    def __init__(self, call_graph: CallGraph, signatures: Signatures | None) -> None:
        """With `signatures`, each distinct call keeps its tensors whole."""
        self._call_graph = call_graph
        self._signatures = signatures
        self.from_gradients: set[int] = set()
        self._has_new_weights = False

    def weight_made(self, weight: torch.Tensor) -> None:
        """A module is being built in the middle of the step."""
        memory = self._call_graph.registry.memory(weight)
        if memory is not None and not memory.views:
            self._has_new_weights = memory.is_new = True
            memory.is_weight |= isinstance(weight, torch.nn.Parameter)

    def _mark_new(self, results: Named) -> None:
        for _, tensor in results:
            if (memory := self._call_graph.registry.memory(tensor)) is not None and not memory.views:
                memory.is_new, memory.uninitialised = True, False

    def _initialises(self, operator: Operator, tensors: Named, in_script: bool) -> bool:
        """As before the first step, that is not recorded. The weight is compared when it is first used."""
        memory = self._call_graph.registry.memory(tensors[0][1]) if tensors else None
        if memory is None or not memory.is_new or memory.views:
            return False
        if not in_script and not isinstance(tensors[0][1], torch.nn.Parameter) and not memory.is_weight:
            return False
        if any(self._call_graph.is_computed(tensor) for _, tensor in tensors[1:]):
            return False
        if operator.in_place or operator.detaches:
            return True
        builds_graph = torch.is_grad_enabled() and tensors[0][1].requires_grad
        return not builds_graph and (in_script or operator.only_converts)

    def _follows_unrecorded(self, tensors: Named) -> bool:
        """Such as an evaluation's metrics. A call that joins them to the model's graph is recorded."""
        if not any(self._call_graph.is_unrecorded(tensor) for _, tensor in tensors):
            return False
        return not (torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in tensors))

    def before(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pending | Passing | None:
        call_graph = self._call_graph
        if not can_observe():
            return None
        if operator.name == "torch.Tensor.new" and all(isinstance(size, int | torch.Size) for size in args[1:]):
            operator = dataclasses.replace(operator, allocates=True)  # given a list, it copies that
        form, tensors = form_of(operator, args, kwargs)
        if operator.allocates:
            tensors = []
        memories = [call_graph.registry.memory(tensor) for _, tensor in tensors]
        # Garbage must not be compared. Whether a call reads it or only fills it shows in the result.
        unread = [place for place, memory in enumerate(memories) if memory is not None and memory.uninitialised]
        if operator.shares and unread:
            return None  # about to be filled from outside PyTorch
        is_data = call_graph.in_script and not (call_graph.function_depth or call_graph.backward_depth)
        if is_data and self._follows_unrecorded(tensors):
            written = tensors[:1] if operator.in_place else []
            return lambda results: call_graph.mark_unrecorded([*results, *written], but=tensors[len(written) :])
        if self._has_new_weights and self._initialises(operator, tensors, is_data):
            return self._mark_new
        if is_data and not any(call_graph.is_computed(tensor) for _, tensor in tensors) and not operator.allocates:
            return None
        if operator.slices and len(tensors) == 1 and self._may_be_scratch(tensors[0][1]):
            return None  # the slice is recorded if something reads it
        row = call_graph.draft(Kind.API, operator.name, site := call_graph.sites.current(operator.wrappers), form.text)
        may_ignore = operator.overwrites or operator.adds_product or "out" in kwargs
        ignored = self._ignored_scratch(operator, tensors, kwargs, unread) if may_ignore else []
        if is_partial := bool(ignored or unread):
            row.inputs = self._resolve_others(tensors, site, ignored, unread)
            unread = [place for place in unread if place not in ignored]
        else:
            row.inputs = call_graph.resolve(tensors, site, memories)
        row.input_names = form.names[: len(tensors)]
        if kwargs and kwargs.get("generator") is not None:
            row.random_state = -1
        pending = Pending(operator, row, tensors, memories, [version(tensor) for _, tensor in tensors], unread, form)
        if not (is_partial or call_graph.backward_depth or operator.escapes or operator.allocates):
            if operator.for_each:
                pending.elements = self._describe_elements(pending, args, kwargs)
            else:
                row.replay = (form.replay_text if all(memories) else arguments.replay_text)(args, kwargs, tensors)
                if self._signatures is not None:
                    pending.is_kept = self._keep_if_distinct(row.op, row.replay, tensors, row.inputs)
        elif is_partial and not (call_graph.backward_depth or operator.for_each):
            pending.late_replay = arguments.replay_text(args, kwargs, tensors)
        if operator.maybe_random:
            pending.random_state = call_graph.mark_randomness()
        return pending

    def _resolve_others(self, tensors: Named, site: Site, ignored: list[int], unread: list[int]) -> list[int]:
        """The numbers of inputs of which some are not to be read. Those that are `unread` stay -1."""
        call_graph, skipped = self._call_graph, {*ignored, *unread}
        read = iter(call_graph.resolve([named for place, named in enumerate(tensors) if place not in skipped], site))
        numbers = [-1 if place in skipped else next(read) for place in range(len(tensors))]
        for place in ignored:
            numbers[place] = call_graph.registry.add(tensors[place][1], None, Role.UNREAD)
        return numbers

    def _keep_if_distinct(self, op: str, replay: str, tensors: Named, numbers: list[int]) -> bool:
        call_graph = self._call_graph
        if self._signatures is None or not replay or any(number in call_graph.gradients.scaled for number in numbers):
            return False
        # An evaluation must not stand for training, whose gradients are to be checked too.
        trains = torch.is_grad_enabled(), bool(call_graph.function_depth)
        signature = op, replay, trains, *((tensor.dtype, tensor.shape, tensor.requires_grad) for _, tensor in tensors)
        size = sum(tensor.numel() for _, tensor in tensors)
        if not self._signatures.admit(signature, [call_graph.registry.largest(number) for number in numbers], size):
            return False
        for number, (_, tensor) in zip(numbers, tensors, strict=True):
            call_graph.keep(number, tensor)
        return True

    def _describe_late(self, pending: Pending, written: list[torch.Tensor]) -> None:
        """It can be made again if the memory has turned out to be ready, or if the call has only filled it."""
        row, rows = pending.row, self._call_graph.registry.rows
        blank = [slot for slot, (_, tensor) in enumerate(pending.tensors) if any(tensor is own for own in written)]
        read = [slot for slot in range(len(pending.tensors)) if slot not in blank]
        is_filled = all(slot in pending.unread or rows[row.inputs[slot]].role is Role.UNREAD for slot in blank)
        if len(blank) > 1 or not is_filled or (blank and pending.operator.is_foreign):
            return
        row.replay = pending.late_replay[:-1] + "".join(f',"blank":{slot}' for slot in blank) + "}"
        tensors, numbers = [pending.tensors[slot] for slot in read], [row.inputs[slot] for slot in read]
        pending.is_kept = self._keep_if_distinct(row.op, row.replay, tensors, numbers)

    def _describe_elements(
        self, pending: Pending, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[str, bool]]:
        """A call on lists of tensors is made again on one element of each."""
        numbers = {id(tensor): number for (_, tensor), number in zip(pending.tensors, pending.row.inputs, strict=True)}
        if (
            not args
            or not isinstance(args[0], list | tuple)
            or any(isinstance(v, list | tuple) for v in kwargs.values())
        ):
            return []
        elements = []
        for place in range(len(args[0])):
            single = tuple([arg[place]] if isinstance(arg, list | tuple) and place < len(arg) else arg for arg in args)
            tensors = arguments.tensors_in([*single, *kwargs.values()])
            replay = arguments.replay_text(single, kwargs, tensors)
            known = [numbers[id(tensor)] for _, tensor in tensors]
            elements.append((replay, self._keep_if_distinct(pending.row.op, replay, tensors, known)))
        return elements

    def _ignored_scratch(
        self, operator: Operator, tensors: Named, kwargs: dict[str, Any], unread: list[int]
    ) -> list[int]:
        """The places of buffers whose old values the call makes no use of."""
        places = [place for place, (name, _) in enumerate(tensors) if name == "out"] if "out" in kwargs else []
        places = [place for place in places + [0] * (operator.overwrites and bool(tensors)) if place not in unread]
        places += [0] * (operator.adds_product and kwargs.get("beta", 1) == 0)
        is_filled = operator.overwrites and not operator.name.endswith(".copy_")
        return [
            place
            for place in places
            if self._may_be_scratch(tensor := tensors[place][1])
            or ((is_filled or not tensor.is_floating_point()) and self._is_unseen(tensor))
        ]

    def _is_unseen(self, tensor: torch.Tensor) -> bool:
        memory = self._call_graph.registry.memory(tensor)
        return memory is not None and not memory.views

    def _may_be_scratch(self, tensor: torch.Tensor) -> bool:
        """A buffer that was allocated out of sight, as DeepSpeed's and Megatron's are, is garbage where unused."""
        if tensor.requires_grad or not tensor.is_floating_point():
            return False
        memory = self._call_graph.registry.memory(tensor)
        if memory is None or memory.name or self._call_graph.names.weight(tensor):
            return False
        return self._call_graph.registry.lookup(tensor, memory)[0] < 0

    def _is_uninitialised(self, tensor: torch.Tensor) -> bool:
        memory = self._call_graph.registry.memory(tensor)
        return memory is not None and memory.uninitialised

    def after(self, pending: Pending | Passing, result: Any) -> None:
        if not isinstance(pending, Pending):
            pending(arguments.tensors_in(result))
            return
        call_graph, row, operator = self._call_graph, pending.row, pending.operator
        if operator.maybe_random and call_graph.mark_randomness() != pending.random_state:
            row.random_state = pending.random_state
        outputs = [("", result)] if type(result) is torch.Tensor else arguments.tensors_in(result)
        if operator.allocates:
            for _, tensor in outputs:
                if call_graph.in_script and not (call_graph.function_depth or call_graph.backward_depth):
                    self.weight_made(tensor)  # or a batch, whose preparation is not recorded either
                elif not call_graph.in_script and (memory := call_graph.registry.memory(tensor)) is not None:
                    memory.uninitialised = True
            return
        written = []
        for (name, tensor), before in zip(pending.tensors, pending.versions, strict=True):
            if name in pending.form.writes or version(tensor) != before:
                place = next((p for p, (_, output) in enumerate(outputs) if output is tensor), len(outputs))
                outputs[place : place + 1] = [(outputs[place][0] if place < len(outputs) else name, tensor)]
                written.append(place)
        if not outputs and not operator.escapes:
            if operator.is_foreign:
                self._look_for_writes(pending, [])
            return
        memories = [call_graph.registry.memory(tensor) for _, tensor in outputs]
        filled = self._settle_unread(pending, memories) if pending.unread else []
        shared = [call_graph.registry.memory(tensor) for _, tensor in pending.tensors] if written else pending.memories
        for memory in shared:
            if memory is not None and (memory.is_arriving or memory.is_void):
                self._follow_unreadable(pending, shared, memories, bool(written))
                break
        for memory in filter(None, memories) if operator.is_foreign else ():
            memory.fingerprints.clear()
        roles = []
        for place, memory in enumerate(memories):
            if memory is not None and memory.uninitialised and not any(outputs[place][1] is t for t in filled):
                roles.append(Role.UNREAD)
            else:
                is_view = not (place in written or operator.is_foreign) and memory in shared
                roles.append(Role.VIEW if is_view else Role.RESULT)
        if pending.late_replay and Role.UNREAD not in roles:
            self._describe_late(pending, [outputs[place][1] for place in written])
        if call_graph.in_script and not self.from_gradients.isdisjoint(row.inputs):
            row.phase = Phase.OPTIMIZER  # clipping and the like
        sources = self._late_sources(pending, outputs) if pending.form.may_be_late else {}
        if operator.for_each and not call_graph.backward_depth:
            self._finish_each(pending, outputs, bool(written), sources)
        else:
            call_graph.finish(
                row,
                outputs,
                written=tuple(written),
                fresh=operator.is_foreign,
                roles=roles,
                keep=pending.is_kept,
                source=sources.get(0),
                memories=memories,
            )
        if operator.is_foreign:
            self._look_for_writes(pending, row.outputs)
        if operator.rectifies and row.outputs and roles == [Role.RESULT] and outputs[0][1].requires_grad:
            fingerprint = call_graph.registry.rows[row.outputs[0]].fingerprint
            if fingerprint >= 0 and outputs[0][1].dim():
                call_graph.registry.fingerprints.add_signs(fingerprint, local(outputs[0][1]))
        if row.phase == Phase.OPTIMIZER:
            self.from_gradients.update(row.outputs)
        if operator.shares and shared:
            call_graph.registry.invalidate(shared[0])

    def _late_sources(self, pending: Pending, outputs: Named) -> dict[int, torch.Tensor]:
        """By its place, what each output on the host will hold once a copy from the device has landed."""
        registry, sources = self._call_graph.registry, {}
        given = [tensor for _, tensor in pending.tensors]
        given = given[len(outputs) :] if pending.operator.in_place else given[:1]
        for place, ((_, output), source) in enumerate(zip(outputs, given, strict=False)):
            if output.is_cpu and not source.is_cpu and (memory := registry.memory(output)) is not None:
                memory.is_arriving = True
                if (values := registry.values(source)) is not None:
                    with undisturbed():
                        sources[place] = values.detach().to(output.dtype).expand(output.shape)
        return sources

    def _follow_unreadable(
        self, pending: Pending, given: list[Memory | None], results: list[Memory | None], has_written: bool
    ) -> None:
        """What is computed from a freed result is garbage. A copy has landed once the job computes with it."""
        if any(memory is not None and memory.is_void for memory in given):
            for result in filter(None, results):
                result.is_void = True
        if pending.form.may_be_late or pending.operator.shares:
            return
        for place, memory in enumerate(given):
            is_read = has_written or not any(memory is other for other in results)
            if memory is not None and memory.is_arriving and is_read:
                memory.is_arriving = False
                if not has_written:
                    pending.row.inputs[place] = self._call_graph.resolve([pending.tensors[place]])[0]

    def _look_for_writes(self, pending: Pending, outputs: list[int]) -> None:
        """After another library's code, in the tensors that it was given and has not returned."""
        call_graph, row = self._call_graph, pending.row
        if call_graph.backward_depth or not call_graph.hidden_writes.is_suspected(site := (row.file, row.line)):
            return

        def writer() -> CallRow:
            inputs = [(name, n) for name, n in zip(row.input_names, row.inputs, strict=True) if "result." not in name]
            names, numbers = [name for name, _ in inputs], [number for _, number in inputs]
            return dataclasses.replace(row, kind=Kind.OPAQUE, inputs=numbers, input_names=names, replay="")

        for _, tensor in pending.tensors:
            memory = call_graph.registry.memory(tensor)
            number, is_fresh = call_graph.registry.lookup(tensor, memory)
            if is_fresh and memory is not None and number not in outputs:
                call_graph.read_again(number, tensor, memory, site, writer)

    def address_taken(self, tensor: torch.Tensor) -> None:
        if (memory := self._call_graph.registry.memory(tensor)) is not None:
            memory.is_exposed = True

    def _settle_unread(self, pending: Pending, results: list[Memory | None]) -> list[torch.Tensor]:
        """Number the inputs in uninitialised memory. Returns those that the call has filled completely."""
        call_graph, row, operator, filled = self._call_graph, pending.row, pending.operator, []
        for place in pending.unread:
            name, tensor = pending.tensors[place]
            memory = call_graph.registry.memory(tensor)
            assert memory is not None
            if not any(memory is other for other in results):  # read, so it was ready
                memory.uninitialised = False
                row.inputs[place] = call_graph.resolve([(name, tensor)])[0]
                continue
            row.inputs[place] = (
                memory.writes[-1] if memory.writes else call_graph.registry.add(tensor, None, Role.UNREAD)
            )
            # An inverse permutation: as many rows are copied as there are.
            is_permuted = operator.name.endswith(".index_copy_") and pending.tensors[-1][1].shape == tensor.shape
            if name in pending.form.writes and (
                operator.overwrites or operator.is_foreign or name.startswith("out") or is_permuted
            ):
                filled.append(tensor)
                data = local(tensor)
                memory.uninitialised = data.numel() * data.element_size() < data.untyped_storage().nbytes()
        return filled

    def _finish_each(self, pending: Pending, outputs: Named, in_place: bool, sources: dict[int, torch.Tensor]) -> None:
        """A row for each element of the lists, as the loop that the call replaces would have."""
        row = pending.row
        by_element: dict[str, list[tuple[str, int]]] = {}
        for name, number in zip(row.input_names, row.inputs, strict=True):
            group, _, element = name.partition(".")
            by_element.setdefault(element, []).append((group, number))
        for place, (_, tensor) in enumerate(outputs):
            inputs = [*by_element.get(str(place), []), *by_element.get("", [])]
            replay, keep = pending.elements[place] if place < len(pending.elements) else ("", False)
            single = dataclasses.replace(row, replay=replay, outputs=[], output_names=[])
            single.input_names, single.inputs = [name for name, _ in inputs], [number for _, number in inputs]
            row.outputs += self._call_graph.finish(
                single, [("", tensor)], written=(0,) if in_place else (), keep=keep, source=sources.get(place)
            )

    def before_function(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pending | None:
        call_graph = self._call_graph
        if not can_observe() or quantised.is_decoding():
            return None
        if quantised.hides_fp8():
            call_graph.notes.add(HIDDEN_FP8)
        operator = _function_operator(f"{function.__module__}.{function.__qualname__}")
        form, tensors = form_of(operator, args, kwargs)
        row = call_graph.draft(Kind.FUNCTION, operator.name, call_graph.sites.current(), form.text)
        read = [named for named in tensors if not self._is_uninitialised(named[1])]
        row.input_names, row.inputs = [name for name, _ in read], call_graph.resolve(read, (row.file, row.line))
        pending = Pending(operator, row, tensors, [], [], [], form, call_graph.mark_randomness(), len(call_graph.calls))
        pending.first_original = call_graph.originals.position(is_repeating=bool(call_graph.backward_depth))
        if len(read) == len(tensors) and not call_graph.backward_depth:
            row.replay = arguments.replay_text(args, kwargs, tensors)
            pending.is_kept = self._keep_if_distinct(row.op, row.replay, tensors, row.inputs)
        call_graph.function_depth += 1
        return pending

    def began_inside_function(self, given: Any, result: Any) -> None:
        """The step began at a module that a custom function called, so that function is a checkpoint."""
        self._call_graph.gradients.pass_through(arguments.tensors_in(given), arguments.tensors_in(result), 0)

    def after_function(self, pending: Pending, result: Any) -> None:
        call_graph, row = self._call_graph, pending.row
        outputs = arguments.tensors_in(result)
        inside = call_graph.calls[pending.calls_before :]
        try:
            if row.op.endswith("CheckpointFunction") or any(call.kind == Kind.MODULE for call in inside):
                call_graph.gradients.pass_through(pending.tensors, outputs, pending.first_original)
                return
        finally:
            call_graph.function_depth -= 1
        if not outputs:
            self._look_for_writes(pending, [])
            return
        if call_graph.mark_randomness() != pending.random_state:
            row.random_state = pending.random_state
        for place, (_, tensor) in enumerate(outputs):
            memory = call_graph.registry.memory(tensor)
            known = call_graph.registry.lookup(tensor, memory)[0]
            if known >= 0 and known not in row.inputs:
                row.inputs.append(known)
                row.input_names.append(f"result.{place}")
            if memory is not None:
                # A custom kernel may have written it without PyTorch knowing.
                memory.uninitialised = False
                memory.fingerprints.clear()
        call_graph.finish(row, outputs, written=(), fresh=True, keep=pending.is_kept)
        self._look_for_writes(pending, row.outputs)
