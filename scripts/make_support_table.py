"""Makes src/trainprobe/migrate/support.tsv from a clone of https://github.com/Ascend/pytorch.

python scripts/make_support_table.py CLONE

It takes facts only: from the vendor's API tables, each name's support on Atlas A2 and A3, its dtypes, and the kinds
of its limits; from the package's source, which names and environment variables exist.
"""

from __future__ import annotations

import ast
import collections
import pathlib
import re
import string
import subprocess
import sys
from collections.abc import Iterator

TABLE = pathlib.Path(__file__).parents[1] / "src/trainprobe/migrate/support.tsv"
# A release's tables for all PyTorch versions stand in one of its tags.
RELEASES = {
    "7.3.1": ("2.7.1", "docs/zh/native_apis", ["2.6.0", "2.7.1", "2.8.0", "2.9.0"]),
    "26.1.0": ("2.7.1", "docs/zh/native_apis", ["2.7.1", "2.9.0", "2.10.0", "2.11.0", "2.12.0"]),
    "26.2.0-beta.1": ("2.13.0", "docs/zh/api/native_api", ["2.13.0"]),
}
MODULES = ["npu", "npu.amp", "npu.memory", "npu.random", "npu.graphs", "npu.streams", "profiler", "optim"]
DTYPE = r"(?:(?:bf|fp|bfloat|float|u?int|complex)\d+\w*|bool|double|half)"
DTYPE_LIST = re.compile(rf"(?:input|self|tensor|params|dtype)?\s*仅?支持\s*({DTYPE}(?:\s*[，、,和]\s*{DTYPE})*)[。；]?")
SPELLINGS = {"double": "float64", "half": "float16"}
Row = tuple[str, bool, list[str]]  # the name, whether it is supported, and the lines of its note


class Clone:
    def __init__(self, path: str) -> None:
        self._path = path

    def git(self, *words: str) -> str:
        return subprocess.run(["git", "-C", self._path, *words], capture_output=True, check=True).stdout.decode()


def table_rows(page: str) -> Iterator[Row]:
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if line.startswith("|") and len(cells) >= 3:
            status = cells[-2]
            if status.startswith(("否", "仅支持")) or ("是" in status and "是否" not in status):
                yield cells[0].split("<br>")[0], "是" in status, cells[-1].split("<br>")


def section_rows(page: str) -> Iterator[Row]:
    """From 26.2 on, each API has a section, and each of a class's members a quoted heading inside it."""
    owner = ""
    for section in re.split(r"(?m)^(?=### |> <font)", page)[1:]:
        heading = re.sub(r"<code>.*?</code>|<[^>]*>|\(.*|^[#> ]+", "", section.partition("\n")[0]).strip()
        owner = heading if section.startswith("#") else owner
        name = heading if section.startswith("#") else f"{owner}.{heading}"
        if marks := re.findall(r"A[23].*\|\s*([✔✘])", section):
            note = section.partition("**限制与说明**：")[2].partition("</div>")[0]
            yield name, "✔" in marks, note.splitlines()


def facts(is_supported: bool, note: list[str]) -> tuple[str, str, str]:
    dtypes, limits = "", set()
    for written in note if is_supported else []:
        line = written.replace("`", "").strip().lstrip("-").strip()
        if not line or "950" in line.partition("：")[0][:40] or line.startswith(("支持Named", "NPU形式")):
            continue
        if not dtypes and (listed := DTYPE_LIST.fullmatch(line)):
            names = (SPELLINGS.get(name, name) for name in re.findall(DTYPE, listed[1]))
            dtypes = ",".join(sorted({re.sub(r"^(b?)fp?(?=\d)", r"\1float", name) for name in names}))
        else:
            limits.add("cpu-fallback" if "回退" in line else "inference-only" if "仅支持推理" in line else "other")
    return "yes" if is_supported else "no", dtypes, ",".join(sorted(limits))


def documented(clone: Clone, tag: str, folder: str) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {}
    for path in clone.git("ls-tree", "-rz", "--name-only", tag, folder).split("\0"):
        if path.endswith(".md"):
            page = clone.git("show", f"{tag}:{path}")
            for written, is_supported, note in (section_rows if "✔" in page else table_rows)(page):
                name = re.sub(r"^Tensor\.", "torch.Tensor.", re.sub(r"\\|\(.*", "", written).strip())
                if re.fullmatch(r"torch(\.\w+)+", name, re.ASCII):
                    found.setdefault(name, facts(is_supported, note))
    assert len(found) > 1000, f"{tag}:{folder} is not laid out as expected"
    return found


def defined(clone: Clone, tag: str) -> Iterator[str]:
    def parsed(module: str) -> list[ast.stmt]:
        stem = f"torch_npu/{module.replace('.', '/')}"
        path = clone.git("ls-tree", "--name-only", tag, f"{stem}.py", f"{stem}/__init__.py").strip()
        return ast.parse(clone.git("show", f"{tag}:{path}")).body

    for module in MODULES:
        for statement in parsed(module):
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
                yield from (f"{module}.{name}" for name in ast.literal_eval(statement.value))
            elif isinstance(statement, ast.ClassDef | ast.FunctionDef):
                yield f"{module}.{statement.name}"
            elif isinstance(statement, ast.AnnAssign):
                yield f"{module}.{ast.unparse(statement.target)}"
            elif isinstance(statement, ast.ImportFrom) and statement.level and module == "npu":
                yield from (f"npu.{alias.asname or alias.name}" for alias in statement.names if alias.name != "*")
    marks = next(statement for statement in parsed("npu.mstx") if isinstance(statement, ast.ClassDef))
    yield from (f"npu.mstx.{member.name}" for member in marks.body if isinstance(member, ast.FunctionDef))


def variables(clone: Clone, tag: str) -> set[str]:
    pattern = r"[\"'](ASCEND|HCCL|TORCH_HCCL|PYTORCH_NPU|PYTORCH_NO_NPU)_[A-Z_]+[\"']"
    return {word.strip("\"'") for word in clone.git("grep", "-hoIE", pattern, tag, "--", "torch_npu").split()}


def main(clone: Clone) -> None:
    lines = ["# Made by scripts/make_support_table.py from https://github.com/Ascend/pytorch. A letter is a release."]
    rows: dict[tuple[str, ...], str] = collections.defaultdict(str)
    letters = iter(string.ascii_lowercase)
    for release, (home, folder, versions) in RELEASES.items():
        for version in versions:
            letter, tag, docs = next(letters), f"v{release}-pytorch{version}", f"v{release}-pytorch{home}"
            pages = f"{folder}/pytorch_{version.replace('.', '-')}"
            lines.append("\t".join(["release", letter, release, version, f"{docs}/{pages}"]))
            for row in (
                *(("api", name, *known) for name, known in documented(clone, docs, pages).items()),
                *(("name", name) for name in set(defined(clone, tag))),
                *(("variable", name) for name in variables(clone, tag)),
            ):
                rows[row] += letter
    lines += ["\t".join([row[0], rows[row], *row[1:]]).rstrip() for row in sorted(rows)]
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Clone(sys.argv[1]))
