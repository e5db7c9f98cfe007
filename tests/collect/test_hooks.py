"""The hook layer: one patch for each entry point, and an account of those that could not be set."""

import ast
import importlib
import itertools
import sys
import types

import pytest
import torch

import trainprobe
from tests.runs import ROOT, codes, fit, mlp
from trainprobe.collect.hooks import Hook, Subscriptions


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("some_library")
    module.greet = lambda name: name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_subscribers_share_one_patch_and_leave_in_any_order(library, order):
    original, hook, subscribers = library.greet, Hook("some_library.greet"), [Subscriptions() for _ in order]
    for number, subscriptions in enumerate(subscribers):
        subscriptions.around(hook, lambda call, run, number=number: f"{run()}{number}")
        assert library.greet.__wrapped__ is original
    for done, number in enumerate(order):
        assert library.greet("") == "".join(map(str, sorted(order[done:])))
        subscribers[number].close()
    assert library.greet is original


def test_a_function_that_the_script_has_bound_serves_the_next_subscriber(library):
    hook, seen = Hook("some_library.greet"), []
    with Subscriptions() as first:
        first.before(hook, seen.append)
        bound = library.greet
    assert bound("a") == "a" and not seen
    with Subscriptions() as second:
        second.after(hook, lambda call, result: seen.append(result))
        bound("b")
    assert seen == ["b"]


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_the_tested_release_has_every_hook(framework):
    assert importlib.import_module(f"trainprobe.collect.backends.{framework}.internals").unhooked() == {}


@pytest.mark.parametrize(
    "owner, name, lost",
    [
        (torch.utils.checkpoint, "_recomputation_hook", "activation checkpoints"),
        (torch.amp.GradScaler, "unscale_", "loss scaling"),
        (torch.distributed.ProcessGroup, "_end_coalescing", "collectives"),
    ],
)
def test_a_missing_hook_forbids_an_all_clear(record, tmp_path, monkeypatch, capsys, owner, name, lost):
    def monitored(folder):
        with trainprobe.monitor(tmp_path / folder):
            fit(mlp(), 12)
        return tmp_path / folder

    bench, curves = record(fit, mlp()), monitored("whole")
    monkeypatch.delattr(owner, name)
    target = record(fit, mlp())
    assert f"{lost} cannot be seen" in capsys.readouterr().err
    assert trainprobe.compare(bench, bench).verdict == "match"
    for pair in ((bench, target), (target, bench), (curves, monitored("partly"))):
        comparison = trainprobe.compare(*pair)
        assert comparison.verdict == "inconclusive" and codes(comparison)[0] == "unhooked"
        assert name in comparison.findings[0].message
    assert trainprobe.overflow(target).verdict == "inconclusive"


def private_names(tree):
    """Of a framework, as far as its imports tell."""
    imported = set()
    own = {"self", "cls", "super()", "sys", *(node.name for node in tree.body if isinstance(node, ast.ClassDef))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] in ("torch", "mindspore"):
                    imported.add(alias.asname or alias.name.partition(".")[0])
                    yield from (part for part in parts if part.startswith("_"))
    for node in ast.walk(tree):
        is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if is_private and imported and ast.unparse(node.value) not in own:
            yield ast.unparse(node)


def test_private_names_of_a_framework_stand_in_one_file():
    assert set(private_names(ast.parse("from torch._C import x\nx.y._z"))) == {"_C", "x.y._z"}
    files = [path for path in (ROOT / "src/trainprobe/collect").rglob("*.py") if path.name != "internals.py"]
    assert not {path.name: found for path in files if (found := list(private_names(ast.parse(path.read_text()))))}
