"""The manual's links, and its list of finding codes."""

import ast
import collections
import re

import pytest

from tests.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_names_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]


# The codes that the source builds with an f-string. A new pattern fails the test until it is listed here.
FORMATTED_CODES = {
    "job-{}": ["job-failed", "job-interrupted", "job-running"],
    "{}-missing": ["rank-missing", "step-missing"],
    "{}-differs": ["weight-differs", "batch-differs"],
}
# One of these beside a parameter `code` tells a finding's code from source code or an exit code.
EXPLANATIONS = {"message", "advice", "what", "why", "reason"}


class CodeScanner:
    """Finds the strings that reach a parameter, field or variable named `code`, without importing the source."""

    def __init__(self, sources):
        self.trees = [ast.parse(source) for source in sources]
        self.positions = collections.defaultdict(set)  # of `code`, by the name of the function or class
        self.definitions = collections.defaultdict(list)  # top-level constants and classes, by name
        for tree in self.trees:
            for node in tree.body:
                for inner in [node, *node.body] if isinstance(node, ast.ClassDef) else [node]:
                    if (position := code_position(inner)) is not None:
                        self.positions[inner.name].add(position)
                if isinstance(node, ast.ClassDef):
                    self.definitions[node.name].append(node)
                for target, value in assignments(node):
                    if name_of(target).isupper():
                        self.definitions[name_of(target)].append(value)

    def codes(self):
        texts = {text for tree in self.trees for value in self.values(tree) for text in self.strings(value)}
        codes = {code for text in texts for code in FORMATTED_CODES.get(text, [text])}
        return {code for code in codes if re.fullmatch(r"(?!\{\}$)[a-z{][a-z0-9{}-]+", code)}

    def values(self, tree):
        """Yield each expression of one file that is used as a code."""
        nodes = list(ast.walk(tree))
        local = {node.name: {position} for node in nodes if (position := code_position(node)) is not None}
        tables = {name_of(target): value for node in tree.body for target, value in assignments(node)}
        for node in nodes:
            for target, value in assignments(node):
                yield from bound_to_code(target, value)
            match node:
                case ast.Call(ast.Attribute(attr=method)) if method in self.positions and not has_explanation(node):
                    pass  # another class has a method of the same name
                case ast.Call():
                    positions = local.get(name_of(node.func)) or self.positions.get(name_of(node.func), ())
                    yield from (value for position, value in enumerate(node.args) if position in positions)
                    yield from (keyword.value for keyword in node.keywords if keyword.arg == "code")
                case ast.Subscript(value=ast.Name(table), slice=ast.Name("code")):
                    yield from getattr(tables.get(table), "keys", [])
                case ast.For(target=ast.Tuple([_, row]), iter=ast.Call(ast.Attribute(ast.Name(table), "items"))):
                    for value in getattr(tables.get(table), "values", []):
                        yield from bound_to_code(row, value)

    def strings(self, value):
        match value:
            case ast.Constant(str(text)):
                return [text]
            case ast.JoinedStr(parts):
                return ["".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)]
            case ast.IfExp(body=first, orelse=second):
                options = [first, second]
            case ast.Attribute(ast.Attribute(ast.Name(enumeration)), "value"):  # any member may be a code
                found = [node for node in self.definitions[enumeration] if isinstance(node, ast.ClassDef)]
                options = [member for node in found for line in node.body for _, member in assignments(line)]
            case ast.Name() | ast.Attribute():
                options = [found for found in self.definitions[name_of(value)] if isinstance(found, ast.Constant)]
            case _:
                options = []
        return [text for option in options for text in self.strings(option)]


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def code_position(node):
    """The position of `code` among the parameters of a function, or the fields of a class, that describes a finding."""
    if isinstance(node, ast.FunctionDef):
        names = [argument.arg for argument in node.args.args if argument.arg not in ("self", "cls")]
    elif isinstance(node, ast.ClassDef):
        names = [name_of(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
    else:
        return None
    return names.index("code") if "code" in names and EXPLANATIONS.intersection(names) else None


def has_explanation(call):
    """Whether a call is given a sentence, or a variable that is named like one."""
    words = [str(part.value) if isinstance(part, ast.Constant) else name_of(part) for part in ast.walk(call)]
    return any(word in EXPLANATIONS or " " in word for word in words)


def assignments(node):
    if isinstance(node, ast.Assign):
        return [(target, node.value) for target in node.targets]
    return [(node.target, node.value)] if isinstance(node, ast.AnnAssign) else []


def bound_to_code(target, value):
    if name_of(target) == "code":
        yield value
    elif isinstance(value, ast.IfExp):
        yield from (*bound_to_code(target, value.body), *bound_to_code(target, value.orelse))
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from bound_to_code(*pair)


def test_the_page_of_findings_lists_exactly_the_codes_of_the_source():
    sources = [path.read_text() for path in (ROOT / "src" / "trainprobe").glob("**/*.py")]
    emitted = CodeScanner(sources).codes()
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs" / "findings.md").read_text().splitlines()]
    rows = [row for row in rows if row and row[0].startswith(" `")]
    listed = {code for row in rows for code in re.findall("`(.*?)`", row[0])}
    assert not emitted - listed, "add these codes to docs/findings.md"
    assert not listed - emitted, "remove these codes from docs/findings.md"
    assert not [row for row in rows if len(row) != 3 or not all(cell.strip() for cell in row)]


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        ('Finding("error", "new", "text")', {"new"}),
        ('Finding("error", "one" if x else "two", "text")', {"one", "two"}),
        ('NAME = "new"\nFinding("error", NAME, "text")', {"new"}),
        ('class Why(Enum):\n A = "one"\n B = "two"\nFinding("error", Why.A.value, "text")', {"one", "two"}),
        ('class Pair:\n def warn(self, at, code, message): ...\npair.warn("here", "new", "a text")', {"new"}),
        ('replace(finding, code="new")', {"new"}),
        ('found.severity, found.code = ("error", "one") if x else ("info", "two")', {"one", "two"}),
        ('ADVICE = {"new": "text"}\nADVICE[code]', {"new"}),
        ('PARTS = {"idle": ("new", "text")}\nfor part, (code, text) in PARTS.items(): ...', {"new"}),
        ('Finding("error", f"new-{kind}", "text")', {"new-{}"}),
        ('def parse(code): ...\nparse("pass")', set()),
    ],
)
def test_each_way_to_write_a_code_is_found(source, codes):
    finding = "class Finding:\n severity: str\n code: str\n message: str"
    assert CodeScanner([finding, source]).codes() == codes
