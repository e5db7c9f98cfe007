"""Recording module calls."""

from __future__ import annotations

import collections
import functools
import inspect
import json
from typing import Any

from torch.nn import Module

from trainprobe.collect.backends.pytorch import arguments
from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.internals import FORWARD_HOOKS
from trainprobe.collect.backends.pytorch.names import uncompiled
from trainprobe.collect.backends.pytorch.randomness import TurnedOff
from trainprobe.collect.backends.pytorch.record.call_graph import CallGraph
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.call_graph import Scope
from trainprobe.store.run.schema import DROPOUT_OFF, MAX_MODULE_DEPTH, Kind


@functools.lru_cache(maxsize=4096)
def describe_class(cls: type) -> tuple[str, tuple[str, ...], Site]:
    """A module class's name, its forward's parameters, and where that is written."""
    home = "torch.nn" if cls.__module__.startswith("torch.nn.modules") else cls.__module__
    code = getattr(inspect.unwrap(inspect.getattr_static(cls, "forward")), "__code__", None)
    if code is None:
        return f"{home}.{cls.__name__}", (), ("", 0)
    return (
        f"{home}.{cls.__name__}",
        code.co_varnames[1 : code.co_argcount],
        (code.co_filename, code.co_firstlineno),
    )


def named_inputs(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
    cls: type = type(uncompiled(module))
    parameters = describe_class(cls)[1]
    given = {parameters[i] if i < len(parameters) else f"arg{i}": arg for i, arg in enumerate(args)}
    return arguments.tensors_in({**given, **kwargs})


def settings_of(module: Module) -> dict[str, Any]:
    """The attributes that change what a module computes, such as an epsilon."""
    constants = getattr(type(module), "__constants__", ())
    values = {
        name: arguments.plain(value)
        for name, value in vars(module).items()
        if name == "training" or (isinstance(value, float) and name[0] != "_") or name in constants
    }
    values.pop("inplace", None)
    return values


class ModuleCalls:
    def __init__(self, call_graph: CallGraph) -> None:
        self._call_graph = call_graph
        self._dropout_rates: dict[int, set[float]] = collections.defaultdict(set)  # by the module's row
        self.unseen_settings: dict[str, dict[str, Any]] = {}

    def enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, sealed: bool) -> Scope | None:
        """`sealed` says that nothing inside the module will be seen."""
        call_graph, outer = self._call_graph, self._call_graph.scopes[-1]
        if len(call_graph.scopes) > MAX_MODULE_DEPTH:
            return None
        cls: type = type(uncompiled(module))
        name, _, (filename, line) = describe_class(cls)
        path = call_graph.names.path(module, search=call_graph.in_script and not call_graph.backward_depth)
        path = outer.path if path is None else path
        site = call_graph.sites.current()
        # PyTorch's own modules are placed at the line that calls them.
        own_site = (shown, line) if (shown := filename and call_graph.sites.shown_name(filename)) else site
        keeps = outer.keeps_tensors or call_graph.is_chosen(path)
        scope = Scope(-1, path, name, own_site, arguments.to_json(settings_of(module)), keeps)
        scope.has_own_code = bool(shown) or any(map(vars(module).get, ("forward", *FORWARD_HOOKS)))
        inputs = named_inputs(module, args, kwargs)
        self.open(scope, site, inputs)
        if inputs and scope.row >= 0 and (inputs[0][1].requires_grad or call_graph.function_depth):
            call_graph.directions.module_entered(module, scope.row, scope.inputs[0][1], inputs[0][1])
        if sealed and not call_graph.backward_depth:
            for inner in module.modules():
                if inner is not module and (inner_path := call_graph.names.path(inner, search=False)) not in (
                    None,
                    path,
                ):
                    self.unseen_settings.setdefault(str(inner_path), settings_of(inner))
        if sealed or not call_graph.sees_calls:
            # Buffers are read before the call can write them, parameters after a hook has gathered them.
            buffers = list(module.named_buffers(recurse=sealed))
            scope.inputs += zip([name for name, _ in buffers], call_graph.resolve(buffers), strict=True)
            scope.weights = lambda: list(module.named_parameters(recurse=sealed))
        return scope

    def enter_compiled(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope:
        """A compiled function is recorded as a module of its own, inside the one that calls it."""
        outer, site = self._call_graph.scopes[-1], self._call_graph.sites.current()
        scope = Scope(-1, outer.path, name, site, keeps_tensors=outer.keeps_tensors)
        return self.open(scope, site, arguments.tensors_in({"args": args, **kwargs}))

    def open(self, scope: Scope, site: Site, inputs: Named) -> Scope:
        call_graph = self._call_graph
        if TurnedOff.is_active:
            self._dropout_rates[call_graph.scopes[-1].row] |= TurnedOff.take()
        numbers = call_graph.resolve(inputs, site)
        scope.inputs = [(name, number) for (name, _), number in zip(inputs, numbers, strict=True)]
        if call_graph.in_script:
            call_graph.mark_randomness()
            call_graph.autocast = call_graph.autocast or arguments.autocast_dtype(
                call_graph.device.type if call_graph.device else "cpu"
            )
        if not call_graph.backward_depth:
            row = call_graph.draft(Kind.MODULE, scope.op, site, scope.args)
            row.module, row.inputs, row.input_names = scope.path, numbers, [name for name, _ in inputs]
            scope.row = call_graph.append(row)
        for (_, tensor), number in zip(inputs, numbers, strict=True):
            call_graph.registry.add_boundary(number, tensor)
            if scope.keeps_tensors:
                call_graph.keep(number, tensor)
        call_graph.scopes.append(scope)
        return scope

    def leave(self, scope: Scope, result: Any, *, knows_dropout: bool = True) -> None:
        """Compiled code does not tell which rates of dropout were turned off."""
        call_graph = self._call_graph
        outputs = arguments.tensors_in(result)
        numbers = call_graph.resolve(outputs, scope.site)
        for (_, tensor), number in zip(outputs, numbers, strict=True):
            call_graph.registry.add_boundary(number, tensor)
        call_graph.close_scope(scope, outputs, numbers)
        if scope.row >= 0 and TurnedOff.is_active and knows_dropout:
            row = call_graph.calls[scope.row]
            rates = sorted(self._dropout_rates.pop(scope.row, set()) | TurnedOff.take())
            row.args = arguments.to_json({**json.loads(row.args), DROPOUT_OFF: rates})
