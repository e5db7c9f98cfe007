"""What no edit fixes: APIs and dtypes that the release lacks or limits, CUDA's libraries, and kernels."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.cuda_names import COUNTERPARTS, library_of, library_place
from trainprobe.migrate.places import Goal, Place
from trainprobe.migrate.python.preamble import Helpers
from trainprobe.migrate.python.tree import Node, Tree, keyword, last_word, module_of, string_of
from trainprobe.migrate.verdicts import DTYPE_ALIASES, api_verdict, dtype_verdict

_JUDGED_ELSEWHERE = ("torch.cuda.", "torch.npu.", "torch.profiler.", "torch.version.", "torch.utils.cpp_extension.")
_FLOAT64 = "An NPU computes it in float32, or on the CPU. Use float32 where that is enough."


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    yield from _libraries(tree)
    for chain in tree.chains:
        node, name = chain[-1]
        call = tree.call_of(node)
        if name in ("triton.jit", "triton.autotune") and tree.enclosing(node, cst.Decorator):
            if name == "triton.jit":
                yield Place(
                    tree.start(node),
                    "error",
                    "triton-kernel",
                    "this function is a Triton kernel",
                    COUNTERPARTS["triton"],
                    name,
                )
        elif library_of(name):
            yield Place(tree.start(node), "info", "", "", needs_cuda=True)
        elif call and name.startswith("torch.utils.cpp_extension.") and _builds_cuda(tree, name, call):
            advice = "Write the kernels in Ascend C, and build them with torch_npu's `NpuExtension`."
            yield Place(tree.start(node), "error", "cuda-extension", "this call builds a CUDA extension", advice, name)
        elif call and name.startswith("torch.") and ".Graph" not in name:
            yield from _verdicts(tree, goal, name, call)
    for call in tree.all(cst.Call):
        if isinstance(call.func, cst.Attribute) and call.func.attr.value == "double" and not call.args:
            start = tree.start(call.func.attr)
            yield Place(start, "warning", "unsupported-dtype", "`.double()` asks for float64", _FLOAT64, ".double()")
        elif last_word(call.func) in ("import_module", "__import__") and call.args:
            if library := library_of(string_of(call.args[0].value)):
                yield _import_place(tree, call, library)
        elif isinstance(call.func, cst.Subscript) and "kernel" in last_word(call.func.value):  # Triton's launch
            yield Place(tree.start(call), "info", "", "", needs_cuda=True)


def _verdicts(tree: Tree, goal: Goal, name: str, call: cst.Call) -> Iterator[Place]:
    start = tree.start(call.func)
    verdict = api_verdict(name, goal.release, start)
    if verdict and (not name.startswith(_JUDGED_ELSEWHERE) or verdict.severity == "warning"):
        yield verdict
    if name == "torch.cuda.DoubleTensor":
        yield Place(start, "warning", "unsupported-dtype", f"`{name}` asks for float64", _FLOAT64, name)
    dtype = tree.name(keyword(call, "dtype") or call)
    if re.fullmatch(r"torch\.\w+", dtype):
        if verdict := dtype_verdict(name, DTYPE_ALIASES.get(dtype[6:], dtype[6:]), goal.release, start):
            yield verdict
        elif dtype in ("torch.float64", "torch.double") and not getattr(goal.release.api(name), "dtypes", ()):
            yield Place(start, "warning", "unsupported-dtype", f"`{name}` asks for float64", _FLOAT64, name)


def _builds_cuda(tree: Tree, name: str, call: cst.Call) -> bool:
    is_loaded = name.endswith((".load", ".load_inline")) and re.search(r"cuda|\.cu\b", tree.text(call))
    return name.endswith(".CUDAExtension") or bool(is_loaded)


def _libraries(tree: Tree) -> Iterator[Place]:
    for statement in tree.imports:
        prefix = f"{module_of(statement)}." if isinstance(statement, cst.ImportFrom) else ""
        names = ["*"] if isinstance(statement.names, cst.ImportStar) else [a.evaluated_name for a in statement.names]
        for library in dict.fromkeys(filter(None, (library_of(prefix + name) for name in names))):
            yield _import_place(tree, statement, library)


def _import_place(tree: Tree, node: Node, library: str) -> Place:
    is_optional = any(isinstance(outer, cst.Try | cst.If | cst.FunctionDef) for outer in tree.ancestors(node))
    place = library_place(library, tree.start(node), is_optional=is_optional)
    place.needs_cuda = True
    return place
