"""What rewritten code needs at the top of its file.

For `--to any` that is a block of definitions, so that each file still runs alone, and without trainprobe.
"""

from __future__ import annotations

import ast
import functools
import importlib.resources
import itertools
import re

import libcst as cst

from trainprobe.migrate.places import Edit
from trainprobe.migrate.python.tree import Node, Tree, descendants, imported

_OPENING = "# Runs on the device at hand: written by `trainprobe migrate --to any`."
_CLOSING = "# End of the device's definitions."
_DEFINITIONS = {
    "DEVICE": '_DEVICE = torch.accelerator.current_accelerator().type if torch.accelerator.device_count() else "cpu"',
    "BACKEND": "_BACKEND = torch.distributed.get_default_backend_for_device(_DEVICE)",
    "DEVICE_UNLESS_CPU": '_DEVICE_UNLESS_CPU = "none" if _DEVICE == "cpu" else _DEVICE',
    "BACKEND_UNLESS_CPU": '_BACKEND_UNLESS_CPU = "none" if _DEVICE == "cpu" else _BACKEND',
    "ACTIVITY": '_ACTIVITY = getattr(torch.profiler.ProfilerActivity, "PrivateUse1" if _DEVICE == "npu" else "CUDA")',
    "device": """def _device(index):
    if not str(index).isdigit():
        return index
    return "cpu" if _DEVICE == "cpu" else f"{_DEVICE}:{index}\"""",
    "pinned": """def _pinned(tensor):
    return tensor if _DEVICE == "cpu" else tensor.pin_memory()""",
    "tensor_type": """def _tensor_type(name):
    return f"torch.{name}" if _DEVICE == "cpu" else f"torch.{_DEVICE}.{name}\"""",
    "accelerator": '_accelerator = _Cpu if _DEVICE == "cpu" else torch.get_device_module(_DEVICE)',
    "nvtx": '_nvtx = getattr(_accelerator, "nvtx", _Cpu.nvtx)',
}
_NAMES = "|".join([*_DEFINITIONS, "Cpu"])


@functools.cache
def cpu_stand_ins() -> dict[str, str]:
    """The source of each member of the class that `migrate --run` uses too."""
    source = importlib.resources.files("trainprobe").joinpath("collect/backends/pytorch/redirect/cpu.py").read_text()
    members: dict[str, str] = {}
    for member in next(node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)).body:
        for node in ast.walk(member):
            for field in {"annotation", "returns"} & set(node._fields):
                setattr(node, field, None)
        if isinstance(member, ast.Assign):
            value = ast.unparse(member.value)
            members |= {ast.unparse(target): f"{ast.unparse(target)} = {value}" for target in member.targets}
        elif isinstance(member, ast.FunctionDef | ast.ClassDef):
            members[member.name] = re.sub(r"\n\n+", "\n", ast.unparse(member))
    return {name: re.sub(r"\bCpu\.", "_Cpu.", code).replace("'", '"') for name, code in members.items()}


class Helpers:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        text = tree.lines.text
        block = re.search(rf"(?s){re.escape(_OPENING)}.*?(\w+)DEVICE = .*?{re.escape(_CLOSING)}", text)
        self._block = block.span() if block else None
        prefixes = ("_" + "any_" * count for count in itertools.count())
        free = (prefix for prefix in prefixes if not re.search(rf"(?<![\w.]){prefix}({_NAMES})\b", text))
        self._prefix = block[1] if block else next(free)

    def __getitem__(self, name: str) -> str:
        return self._prefix + name

    def holds(self, offset: int) -> bool:
        return self._block is not None and self._block[0] <= offset < self._block[1]

    def definitions(self, edits: list[Edit]) -> list[Edit]:
        pattern = re.compile(rf"(?<![\w.]){self._prefix}({_NAMES})\b(?:\.(\w+))?")
        lines = self._tree.lines
        users = [edit for edit in edits if pattern.search(edit.text) or "torch.accelerator." in edit.text]
        if not users:
            return []
        used = pattern.findall("\n".join([edit.text for edit in users] + [lines.text] * bool(self._block)))
        block = re.sub(rf"(?<![\w.])_(?=({_NAMES})\b)", self._prefix, _block(used))
        if self._block:
            return [Edit(*self._block, 0, block.replace("\n", lines.newline))]
        return _insert(self._tree, block, min(edit.start for edit in users), needs_torch=True)


def _block(used: list[tuple[str, str]]) -> str:
    names = {"DEVICE"} | {name for name, _ in used}
    names |= {name.removesuffix("_UNLESS_CPU") for name in names}
    members = {member for name, member in used if name == "accelerator"} | ({"nvtx"} & names)
    stand_ins = cpu_stand_ins()
    for _ in range(2):
        members |= {inner for name in members for inner in re.findall(r"_Cpu\.(\w+)", stand_ins.get(name, ""))}
    parts = [code for name, code in _DEFINITIONS.items() if name in names and name not in ("accelerator", "nvtx")]
    if members:
        body = "\n".join(code for name, code in stand_ins.items() if name in members)
        parts += ["class _Cpu:\n" + re.sub(r"(?m)^", "    ", body), _DEFINITIONS["accelerator"]]
        parts += [_DEFINITIONS["nvtx"]] * ("nvtx" in names)
    text = "\n".join(f"\n\n{part}\n\n" if "\n" in part else part for part in parts)
    return f"{_OPENING}\n" + re.sub(r"\n{4,}", "\n\n\n", f"{text}\n{_CLOSING}")


def import_torch_npu(tree: Tree, edits: list[Edit]) -> list[Edit]:
    """PyTorch loads it unasked, so a file that has no import of torch, and does not name it, needs none."""
    statements = [
        statement
        for statement in tree.imports
        if not any(isinstance(outer, cst.FunctionDef | cst.ClassDef) for outer in tree.ancestors(statement))
    ]
    if any(("torch_npu", "torch_npu") in imported(statement) for statement in statements):
        return []
    first_use = min((edit.start for edit in edits if re.match(r"torch_npu\.", edit.text)), default=None)
    lines = tree.lines
    for statement in sorted(filter(_imports_torch, statements), key=tree.start):
        line, start = tree.parents[statement], tree.start(statement)
        is_sure = first_use is None or (tree.parents[line] is tree.module and start < first_use)
        if isinstance(line, cst.SimpleStatementLine) and is_sure:
            indent = re.match(r"[ \t]*", lines.around(start))
            end = lines.end_of(tree.span(line)[1])
            return [Edit(end, end, 1 << 30, f"{lines.newline}{indent[0] if indent else ''}import torch_npu")]
    return [] if first_use is None else _insert(tree, "import torch_npu", first_use, needs_torch=False)


def _imports_torch(statement: Node) -> bool:
    is_import = isinstance(statement, cst.Import | cst.ImportFrom)
    return is_import and any(name.partition(".")[0] == "torch" for _, name in imported(statement))  # type: ignore[arg-type]


def _holds_import_of_torch(statement: Node) -> bool:
    return not isinstance(statement, cst.FunctionDef | cst.ClassDef) and any(
        map(_imports_torch, descendants(statement))
    )


def _insert(tree: Tree, code: str, first_use: int, *, needs_torch: bool) -> list[Edit]:
    """After the imports around the first one of torch, since a script may set variables before that."""
    earlier = [statement for statement in tree.module.body if tree.span(statement)[1] <= first_use]
    with_torch = (number for number, own in enumerate(earlier) if _holds_import_of_torch(own))
    count = next(with_torch, -1) + 1
    while count < len(earlier) and _is_heading(earlier[count], is_first=count == 0):
        count += 1
    plain = [inner for own in earlier[:count] if isinstance(own, cst.SimpleStatementLine) for inner in own.body]
    has_torch = any(isinstance(own, cst.Import) and ("torch", "torch") in imported(own) for own in plain)
    if needs_torch and not has_torch:
        code = f"import torch\n\n{code}"
    lines = tree.lines
    if count:
        end = lines.end_of(tree.span(earlier[count - 1])[1])
        return [Edit(end, end, 1 << 30, f"\n\n{code}".replace("\n", lines.newline))]
    first = tree.module.body[0]
    start = lines.start_of(tree.start(next(iter(getattr(first, "decorators", ())), first)))
    return [Edit(start, start, -(1 << 30), f"{code}\n\n".replace("\n", lines.newline))]


def _is_heading(statement: Node, *, is_first: bool) -> bool:
    if not isinstance(statement, cst.SimpleStatementLine):
        return False
    inner = statement.body[0]
    is_docstring = is_first and isinstance(inner, cst.Expr) and isinstance(inner.value, cst.BaseString)
    return is_docstring or isinstance(inner, cst.Import | cst.ImportFrom)
