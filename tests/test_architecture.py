"""What import-linter's contracts do not cover."""

import graphlib
import re

import grimp

from tests.runs import ROOT


def test_no_module_imports_itself_through_others():
    """Imports for type annotations alone do not count."""
    graph = grimp.build_graph("trainprobe", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_every_source_path_in_the_developers_pages_exists():
    folders = [ROOT / name for name in ("src", "tests", "scripts", "examples", "compat")]
    found = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    paths = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in found]
    text = "".join((ROOT / "docs" / page).read_text() for page in ("architecture.md", "development.md"))
    named = set(re.findall(r"`([a-z_/]+(?:\.py|/))`", text))
    assert named and not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]
