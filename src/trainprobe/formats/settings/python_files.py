"""The settings of a Python config. It is parsed and never run: what is not a literal is kept as its text."""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.store.config import Setting

IMPORTS = "_base_"  # relative imports go by the name that MMEngine gives to inherited files


def parse_python(text: str, path: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the compiler's, about the user's escapes
            return ast.parse(text)
    except SyntaxError as error:
        raise TrainprobeError(f"{path}:{error.lineno} cannot be parsed ({error.msg}); correct it there") from error
    except MemoryError as error:  # the parser's own stack
        raise RecursionError from error


def python_tree(text: str, path: str) -> dict[str, Any]:
    """Dotted names, with a `Setting` for each leaf. A name that is assigned again gets a number."""
    tree: dict[str, Any] = {}
    counts = collections.Counter[str]()
    module = parse_python(text, path)
    try:
        statements = list(_statements(module.body, ""))
    except ValueError as error:
        raise TrainprobeError(f"{path} holds a number of thousands of digits; correct it") from error
    for name, value in statements:
        counts[name] += 1
        tree[name if counts[name] == 1 else f"{name} #{counts[name]}"] = value
    imports = (node for node in ast.walk(module) if isinstance(node, ast.ImportFrom))
    if imported := [name for node in imports for name in _files(node, os.path.dirname(os.path.abspath(path)))]:
        tree[f"imports.{IMPORTS}"] = imported
    return tree


def _files(node: ast.ImportFrom, folder: str) -> Iterator[str]:
    """The other configs that it imports. A module of the program's own code is none."""
    for module in [node.module] if node.module else [alias.name for alias in node.names]:
        name = "../" * (node.level - 1) + module.replace(".", "/") + ".py"
        place = os.path.normpath(os.path.join(folder, name))
        is_config = re.search(r"(?i)conf|cfg|_base_|setting|param", "/".join(place.split("/")[-4:]))
        if is_config and (node.names[0].name == "*" or (node.level and os.path.isfile(place))):
            yield name


def _statements(body: Sequence[ast.stmt], prefix: str) -> Iterator[tuple[str, Any]]:
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if node.value is not None:
                    yield prefix + _name(target), _value(node.value)
        elif isinstance(node, ast.AugAssign):
            yield prefix + _name(node.target), _text(node)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            inner = f"{prefix}{node.name}."
            yield from ((inner + name, value) for name, value in _signature(node))
            yield from _statements(node.body, inner)
        elif isinstance(node, ast.Return) and node.value is not None:
            yield f"{prefix}return", _value(node.value)
        elif isinstance(node, ast.If):
            yield f"{prefix}if", _text(node.test)
            yield from _statements(node.body, f"{prefix}if.")
            yield from _statements(node.orelse, f"{prefix}else.")
        elif isinstance(node, ast.With):
            yield from _statements(node.body, prefix)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield prefix + _name(node.value.func), _value(node.value)
        elif not isinstance(node, ast.Import | ast.ImportFrom | ast.Pass | ast.Expr):
            yield prefix + type(node).__name__.lower(), _text(node)


def _signature(node: ast.ClassDef | ast.FunctionDef) -> Iterator[tuple[str, Any]]:
    if isinstance(node, ast.ClassDef):
        yield from (("bases", _text(base)) for base in node.bases)
        return
    named = [*node.args.posonlyargs, *node.args.args][::-1]
    pairs = [
        *zip(named, node.args.defaults[::-1], strict=False),
        *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
    ]
    yield from ((argument.arg, _value(default)) for argument, default in pairs if default)


def _name(node: ast.expr) -> str:
    return re.sub(r"\['([^']*)'\]", r".\1", ast.unparse(node))


def _text(node: ast.expr | ast.stmt) -> Setting:
    return Setting("", ast.unparse(node), line=node.lineno)


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = enumerate(zip(node.keys, node.values, strict=True))
        return {ast.unparse(key).strip("'") if key else f"**{n}": _value(item) for n, (key, item) in pairs}
    if isinstance(node, ast.Call) and not re.search(r"environ|getenv", called := ast.unparse(node.func)):
        fields = {} if called == "dict" else {"_call_": _text(node.func)}
        fields |= {str(number): _value(argument) for number, argument in enumerate(node.args)}
        return fields | {word.arg or f"**{n}": _value(word.value) for n, word in enumerate(node.keywords)}
    if isinstance(node, ast.Constant | ast.UnaryOp):
        with contextlib.suppress(ValueError):
            value = ast.literal_eval(node)
            if isinstance(value, str | int | float | None) and repr(value) not in ("inf", "-inf"):
                return Setting("", value, line=node.lineno)
    return _text(node)
