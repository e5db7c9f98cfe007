"""What import-linter's contracts do not cover."""

import graphlib
import inspect
import re

import grimp
import pytest

import trainprobe
from tests.runs import ROOT


def test_no_module_imports_itself_through_others():
    """Imports for type annotations count too."""
    graph = grimp.build_graph("trainprobe", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("name", [name for name in trainprobe.__all__ if name != "__version__"])
def test_the_public_api_documents_every_argument(name):
    """Each has an entry under `Args:` or `Attributes:`, or is named in backticks."""
    public = getattr(trainprobe, name)
    assert public.__doc__
    if name not in ("Record", "TrainprobeError"):  # users receive these, and never construct them
        text, arguments = inspect.getdoc(public), inspect.signature(public).parameters
        assert not [word for word in arguments if not re.search(rf"(?m)^ +{word}: |`{word}`", text)]


def test_every_source_path_in_the_developers_pages_exists():
    folders = [ROOT / name for name in ("src", "tests", "scripts", "examples", "compat")]
    found = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    paths = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in found]
    text = "".join((ROOT / "docs" / page).read_text() for page in ("architecture.md", "development.md"))
    named = set(re.findall(r"`([a-z_/]+(?:\.py|/))`", text))
    assert named and not [name for name in named if not any(path.endswith(f"/{name}") for path in paths)]
