"""Rewriting a piece of source, with the checks that hold for every piece."""

import re
import textwrap

from trainprobe.migrate.places import Goal, apply
from trainprobe.migrate.python.examining import examine_python
from trainprobe.migrate.python.rules.methods import classes_with_cuda
from trainprobe.migrate.support import choose_release


def goal(to="npu", release=None, text=""):
    return Goal(to, choose_release(release), frozenset(classes_with_cuda(text)))


def places(text, to="npu", release=None):
    found, unsieved = (
        examine_python(text, goal(to, release, text), prefilters=prefilters) for prefilters in (True, False)
    )
    assert [own for own in found if own.code] == [own for own in unsieved if own.code]
    assert not any("safely" in own.advice for own in found)
    return found


def edited(text, found):
    return apply(text, (edit for place in found for edit in place.edits))


def rewritten(text, to="npu", release=None):
    new = edited(text, places(text, to, release))
    assert edited(new, places(new, to, release)) == new
    return new


def body(code, to="npu", release=None):
    """What becomes of it after `import torch`, without what is added at the top."""
    new = rewritten(f"import os\nimport torch\n{textwrap.dedent(code).strip()}\n", to, release)
    new = re.sub(r"(?s)\n\n# Runs on the device.*?definitions\.|\nimport torch_npu(?=\n)", "", new)
    return new.removeprefix("import os\nimport torch\n").strip()


def listed(code, to="npu", release=None):
    """The places that have no edit."""
    found = places(f"import os\nimport torch\n{textwrap.dedent(code).strip()}\n", to, release)
    return [(place.code, place.op) for place in found if place.code and not place.edits]
