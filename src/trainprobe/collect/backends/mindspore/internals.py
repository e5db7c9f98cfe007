"""Every private name of MindSpore that the collectors use, and the entry points that they hook.

A missing name fails this import, so the job runs unrecorded and says so. A missing hook is listed by `unhooked`.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable
from typing import Any

import mindspore
from mindspore import Tensor, _c_expression, context, nn
from mindspore.common.generator import default_generator

from trainprobe.collect.hooks import Hook, find


def _first_loaded(*names: str) -> str:
    """Modules have moved between releases, and their old names now print a warning."""
    paths = [f"mindspore.{name}" for name in names]
    return next((path for path in paths if path in sys.modules), paths[0])


_API = _first_loaded("graph.api", "common.api")
_api = sys.modules[_API]

# The state of this thread.

jit_context = sys.modules[_first_loaded("graph.jit_context", "common.jit_context")].jit_context  # set while it traces
no_grad = _api._no_grad
_executor = _api._pynative_executor


def synchronise() -> None:
    """Wait for all operators. One that has failed raises here."""
    _executor.sync()


def is_differentiating() -> bool:
    return bool(_executor.requires_grad())


def in_backward() -> bool:
    engine = getattr(_executor, "get_current_autodiff_engine_id", None)
    return engine is not None and engine() >= 0


def runs_as_graph() -> bool:
    return bool(context._get_mode() == context.GRAPH_MODE and os.getenv("MS_JIT") != "0")


# Settings.


def context_value(name: str) -> Any:
    """Not through get_context, which warns about each name that has since got a function of its own."""
    key = getattr(_c_expression.ms_ctx_param, name, None)
    return None if key is None else _c_expression.MSContext.get_instance().get_param(key)


def is_deterministic() -> bool:
    with contextlib.suppress(AttributeError):
        return _c_expression.DeviceManagerConf.get_instance().get_deterministic() in (True, "ON")
    return False


def experimental_config(profiler: Any, **options: Any) -> Any:
    return profiler._ExperimentalConfig(**options)


# The generator of `mint`.


def generator_state() -> dict[str, int]:
    return {name: int(Tensor.asnumpy(getattr(default_generator, name))) for name in ("_seed", "_offset")}


def set_generator_state(state: dict[str, int]) -> None:
    for name in ("_seed", "_offset"):
        getattr(default_generator, name).set_data(Tensor(state[name], mindspore.int64))


def seed_generator(seed: int) -> None:
    """With no operator, which would choose the device before the script can."""
    set_generator_state({"_seed": seed, "_offset": 0})
    default_generator._generator.add_prim_attr("manual_seed", True)


# Cells, optimizers and groups.

CHILDREN, PARAMETERS, BUFFERS = "_cells", "_params", "_buffers"  # in a cell's `vars`
OPTIMIZED = "_parameters"  # of an optimizer
WORLD_GROUP = "_world_group"  # how its name ends


# Recomputation.

_RECOMPUTE = "mindspore.common.recompute"


def reentrant_block(cell: nn.Cell) -> nn.Cell | None:
    """What the cell calls, and calls again in the backward pass, if it is a reentrant recomputation."""
    return cell.net if type(cell) is find(f"{_RECOMPUTE}._RecomputeCell") else None


def recomputing_to_the_end() -> contextlib.AbstractContextManager[object]:
    """Or else a block's last calls, such as its dropout, would not return when it is recomputed."""
    stops_early = find(f"{_RECOMPUTE}._set_recompute_early_stop")
    return stops_early(False) if stops_early else contextlib.nullcontext()


# Autograd nodes.

HAS_NODES = hasattr(Tensor, "_grad_node")  # early releases keep the autograd graph to themselves


def node_of(tensor: Tensor) -> Any:
    return tensor._grad_node if HAS_NODES else None


def output_index(tensor: Tensor) -> int:
    return tensor._output_index


def requires_grad(tensor: Tensor) -> bool:
    return getattr(tensor, "_requires_grad", True)


def has_id(node: Any) -> bool:
    """Without one, a weight's node has only a name, which other weights' may have too."""
    return hasattr(node, "_unique_id")


def node_key(node: Any) -> Hashable:
    """Each look at an autograd node gives another Python object."""
    if has_id(node):
        return node._unique_id()
    return node.name() if node.is_leaf() else node._sequence_nr()


# Entry points.

_CAPTURE = _first_loaded("graph._utils.pijit_context", "common._pijit_context") + ".PIJitCaptureContext"
_FUNCTION = "mindspore.common._grad_function._Function"
_SCALERS = ("mindspore.amp.DynamicLossScaler", "mindspore.amp.StaticLossScaler")

CELL_CALL = Hook("mindspore.nn.Cell.__call__")  # the graph compiler reads `construct`, and never this
CUSTOM_BPROP = Hook("mindspore.nn.Cell._call_custom_bprop")
FUNCTION = Hook(f"{_FUNCTION}.apply", stand_in=lambda method, wrap: classmethod(wrap(method.__func__)))
RECOMPUTATION = Hook(f"{_RECOMPUTE}.recompute_without_reentrant")  # early releases have only the reentrant form
JIT_CALL = Hook(f"{_API}._JitExecutor.__call__")
TRACING_START, TRACING_END, BACKWARD = (
    Hook(f"{_API}._PyNativeExecutor.{name}") for name in ("new_graph", "end_graph", "grad")
)
COMPILE = Hook(*(f"mindspore._c_expression.{name}Executor_.compile" for name in ("Graph", "Jit")))
CAPTURE_START, CAPTURE_END = Hook(f"{_CAPTURE}.__enter__"), Hook(f"{_CAPTURE}.__exit__")
OPTIMIZER_CREATION = Hook("mindspore.nn.Optimizer.__init__", "mindspore.experimental.optim.Optimizer.__init__")
SCALING = Hook(*(f"{scaler}.{name}" for scaler in _SCALERS for name in ("scale", "unscale")))
SCALE_ADJUSTMENT = Hook(*(f"{scaler}.adjust" for scaler in _SCALERS))
CLIPPING = Hook("mindspore.ops.clip_by_global_norm", "mindspore.ops.clip_by_norm")
WAIT = Hook("mindspore._c_expression.CommHandle.wait")
NEXT_BATCH = Hook("mindspore.dataset.engine.iterators.Iterator.__next__")
PROFILER_CREATION = Hook("mindspore.profiler.profile.__init__", "mindspore.profiler.Profiler.__init__")


def unhooked() -> dict[str, str]:
    """The names that this release lacks, each with what is then not seen."""
    hooks = {
        "module calls": [CELL_CALL],
        "compiled code": [JIT_CALL, COMPILE],
        "backward passes": [
            TRACING_START,
            TRACING_END,
            BACKWARD,
            CUSTOM_BPROP,
            *([FUNCTION] if find(_FUNCTION) else []),
        ],
        "optimizer steps": [OPTIMIZER_CREATION],
        "loss scaling": [SCALING, SCALE_ADJUSTMENT],
        "collectives": [WAIT],
    }
    missing = {path: lost for lost, own in hooks.items() for hook in own for path in hook.missing()}
    probe = vars(nn.Cell())
    return missing | {f"mindspore.nn.Cell.{name}": "weights" for name in (CHILDREN, PARAMETERS) if name not in probe}
