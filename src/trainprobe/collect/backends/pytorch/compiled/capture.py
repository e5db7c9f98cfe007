"""Reading a graph of Dynamo's into a `Program`, before the back end changes it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import operator
import re
from typing import Any

import torch
from torch import fx

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.compiled.program import (
    Modes,
    Op,
    Program,
    Slot,
    Span,
    Unsupported,
    leaves_of,
    mapped,
)
from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.hooks import Call, Run

_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in ', re.MULTILINE)
_CHECKPOINT, _FUNCTION = "tag_activation_checkpoint", "autograd_function_apply"
_KERNEL = "triton_kernel_wrapper_mutation"
# The other operators that take graphs, and do nothing but compute.
_PURE = {"cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention", "invoke_subgraph", "wrap"}
_PURE |= {"hints_wrapper", "register_hook", _CHECKPOINT, _FUNCTION, _KERNEL}
_COMMUNICATES = re.compile(r"c10d|dtensor|symm_mem|fsdp|all_?(reduce|gather|to_?all)|reduce_?scatter|send|recv")
_KEEPS_STATISTICS = re.compile(r"(batch|instance)_norm|moving_avg")  # they write without raising a version
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_SETS_MODES = (internals.SET_GRAD, internals.SET_ATTENTION, internals.ATTENTION_BY_NAME)
_SETS_MODES += (internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST)  # type: ignore[assignment]


def note_traced_call(call: Call, run: Run) -> Any:
    """A node's metadata names its modules, but not what they were given or returned. Dynamo knows as it traces."""
    try:
        variable, tracer, args, kwargs = (*call.args, *call.kwargs.values())
        graph, depth, site = tracer.output.graph, len(tracer.nn_module_stack), _traced_site(tracer)
        last, args, kwargs = next(iter(reversed(graph.nodes)), None), list(args), dict(kwargs)
    except Exception:
        return run()
    result = run()
    try:
        nodes = list(itertools.takewhile(lambda node: node is not last, reversed(graph.nodes)))
        callee, keys = _traced_callee(variable, nodes, depth)
        given = tuple(map(internals.traced_value, args)), {k: internals.traced_value(v) for k, v in kwargs.items()}
        span = Span(callee, site, *given, internals.traced_value(result))
        internals.notes_of(tracer.output).update(dict.fromkeys(keys, span))
    except Exception:
        pass  # its calls then count as its parent's
    return result


def _traced_callee(variable: Any, nodes: list[fx.Node], depth: int) -> tuple[Any, list[Any]]:
    """What was called, and the keys by which its `nodes` tell this call."""
    inner = [key for node in nodes for key in list(node.meta.get("nn_module_stack", ()))[depth : depth + 1]]
    if (function := vars(variable).get("fn_cls")) is not None:  # without gradients, only its forward code is left
        return function, [node for node in nodes if _name(node) == _FUNCTION] or ([] if inner else nodes)
    name = variable.source.name
    return name() if callable(name) else name, [
        key for key in inner if key.partition("@")[0] == str(id(variable.value))
    ]


def _traced_site(tracer: Any) -> Site:
    while tracer is not None:
        if name := internals.SITES.shown_name(tracer.f_code.co_filename):
            return name, tracer.lineno
        tracer = getattr(tracer, "parent", None)
    return NOWHERE


def program_of(module: fx.GraphModule, notes: dict[Any, Span]) -> Program:
    """Raises `Unsupported` for a graph that does more than compute."""
    _check(module)
    reader = _Reader(notes)
    program = reader.program(module)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]

    def inputs_among(tensors: list[torch.Tensor]) -> frozenset[Slot]:
        storages = set(_storages(tensors))
        return frozenset(reader.values[node] for node in placeholders if storages & set(_storages(_example(node))))

    # Dynamo has run the graph on tensors without data.
    results = leaves_of([_example(node) for node in reader.nodes], torch.Tensor)
    program.written_unseen = inputs_among([tensor for node in reader.nodes for tensor in _unseen_writes(node)])
    program.written = program.written_unseen | inputs_among(list(filter(internals.version, results)))
    program.is_dynamic = any(isinstance(_example(node), torch.SymInt) or _is_float(node) for node in placeholders)
    for span in reader.spans.values():
        span.args, span.kwargs, span.result = reader.translated((span.args, span.kwargs, span.result))
    return program


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _storages(value: Any) -> list[int]:
    tensors = leaves_of(value, torch.Tensor)
    return [internals.storage_id(tensor.untyped_storage()) for tensor in tensors if tensor.layout is torch.strided]


def _unseen_writes(node: fx.Node) -> list[torch.Tensor]:
    given = leaves_of([_example(source) for source in node.all_input_nodes], torch.Tensor)
    if _name(node) == _KERNEL or (_name(node) == internals.GET_DATA and internals.version(_example(node))):
        return given
    if _KEEPS_STATISTICS.search(_name(node)):
        return [tensor for tensor in given if tensor.dim() < 2 and not tensor.requires_grad]
    return []


def _is_float(node: fx.Node) -> bool:
    """Dynamo passes a Python float that may change as a tensor."""
    return node.op == "placeholder" and bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def _check(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_module":
            raise Unsupported("this release of PyTorch leaves modules in its graphs")
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            if isinstance(value, fx.GraphModule):
                _check(value)
            elif not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter) or value.requires_grad:
                raise Unsupported("its graph holds weights or objects of its own")
        elif node.op == "call_function" and _name(node) not in _SETS_MODES and _has_effects(node):
            raise Unsupported(f"it calls `{_name(node)}`, which must not run twice")


def _has_effects(node: fx.Node) -> bool:
    target, result = node.target, _example(node)
    if isinstance(target, internals.HIGHER_ORDER):
        return _name(node) not in _PURE
    if isinstance(target, internals.REGISTERED_OPERATOR):
        name, parameters, writes = internals.schema_of(target)
        if not name.startswith(("aten::", "prims::")):
            is_collective = _COMMUNICATES.search(name) or {"group", "group_name"} & set(parameters)
            return bool(is_collective) or not (writes or leaves_of(result, torch.Tensor))
    if (getattr(target, "__module__", None) or "").startswith(internals.STATEFUL_MODULES):
        return True
    is_idle = not (node.all_input_nodes or leaves_of(result, (torch.Tensor, *_NUMBERS)))
    return is_idle and not _name(node).startswith(internals.ASSERTIONS)


def _site(node: fx.Node) -> Site:
    for filename, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if name := internals.SITES.shown_name(filename):
            return name, int(line)
    return NOWHERE


def _own_copy(value: Any) -> Any:
    """Of a graph that an operator takes. It keeps nothing of the compiler's alive."""
    if not isinstance(value, fx.GraphModule):
        return value
    graph = copy.deepcopy(value.graph)
    held = {n.target: _own_copy(operator.attrgetter(n.target)(value)) for n in graph.nodes if n.op == "get_attr"}
    for node in graph.nodes:
        node.meta = {}
    return fx.GraphModule(held, graph)


class _Reader:
    def __init__(self, notes: dict[Any, Span]) -> None:
        self._notes = notes
        self.values: dict[fx.Node, Any] = {}  # a slot, or a constant
        self.nodes: list[fx.Node] = []
        self.spans: dict[Any, Span] = {}
        self._modes = Modes()
        self._checkpoint: object = None

    def translated(self, value: Any) -> Any:
        return mapped(value, lambda leaf: self.values.get(leaf) if isinstance(leaf, fx.Node) else leaf)

    def program(self, module: fx.GraphModule) -> Program:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        program = Program([_slot(node) for node in placeholders], [], None)
        program.outputs = self._read(module, program.inputs, program.ops)
        return program

    def _read(self, module: fx.GraphModule, inputs: Any, ops: list[Op]) -> Any:
        given = iter(inputs)
        for node in module.graph.nodes:
            self.nodes.append(node)
            if node.op == "output":
                return self.translated(node.args[0])
            if node.op == "placeholder":
                self.values[node] = next(given)
            elif node.op == "get_attr":
                self.values[node] = operator.attrgetter(node.target)(module)
            else:
                self.values[node] = self._call(node, self.translated(node.args), self.translated(node.kwargs), ops)
        return None

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], ops: list[Op]) -> Any:
        name = _name(node)
        if node.op == "call_function" and name in _SETS_MODES:
            return self._set_modes(name, args)
        if node.target is operator.getitem and isinstance(args[0], tuple | list) and isinstance(args[1], int):
            return args[0][args[1]]
        if name == _CHECKPOINT:
            outer, self._checkpoint = self._checkpoint, self._checkpoint or object()
            result = self._read(args[0], args[1:], ops)
            self._checkpoint = outer
            return result
        keys = [*node.meta.get("nn_module_stack", ()), *([] if name == _FUNCTION else [node])]
        modules = tuple(filter(None, map(self._span, keys)))
        op = Op(_slot(node), node.target, mapped(args, _own_copy), kwargs, self._modes, _site(node), modules)
        op.checkpoint, op.is_plumbing = self._checkpoint, name == "item" and _is_float(node.all_input_nodes[0])
        if name == internals.GET_DATA:
            op.target, op.args = getattr, (args[0], "data")
        elif name == _FUNCTION:
            outer_modes, self._modes, self._checkpoint = self._modes, Modes(), None
            op.function, op.body = self._span(node), self.program(args[0])
            for inner in op.body.ops:
                inner.modules = ()
            self._modes, self._checkpoint = outer_modes, op.checkpoint
        ops.append(op)
        return op.slot

    def _span(self, key: Any) -> Span | None:
        if (noted := self._notes.get(key)) is not None and noted not in self.spans:
            self.spans[noted] = dataclasses.replace(noted)
        return self.spans.get(noted)

    def _set_modes(self, name: str, args: tuple[Any, ...]) -> Any:
        modes = self._modes
        if name == internals.SET_GRAD:
            self._modes = dataclasses.replace(modes, grad=args[0])
        elif name == internals.SET_ATTENTION:
            self._modes = dataclasses.replace(modes, attention=tuple(args[0]))
        elif name == internals.ENTER_AUTOCAST:
            device, dtype, is_enabled = args[:3]
            self._modes = dataclasses.replace(modes, autocasts=(*modes.autocasts, (device, dtype, is_enabled)))
        elif name == internals.EXIT_AUTOCAST:
            self._modes = dataclasses.replace(modes, autocasts=modes.autocasts[:-1])
        return args[0] if name == internals.ATTENTION_BY_NAME else None


def _slot(node: fx.Node) -> Slot:
    result = _example(node)
    is_plain = bool(leaves_of(result, (*_NUMBERS, torch.Size))) and not leaves_of(result, torch.Tensor)
    is_assertion = node.op != "placeholder" and _name(node).startswith(internals.ASSERTIONS)
    takes_tensors = any(leaves_of(_example(source), torch.Tensor) for source in node.all_input_nodes)
    return Slot(node.name, not (is_plain or is_assertion or (result is None and not takes_tensors)))
