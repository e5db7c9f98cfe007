"""`trainprobe migrate` on large repositories.

python -m benchmarks.migrating CHECKOUT...            time, and what must hold of every output file
python -m benchmarks.migrating --sample N CHECKOUT... N edits drawn at random, to be judged
"""

import ast
import json
import pathlib
import random
import subprocess
import sys
import tempfile
import time
import warnings

import libcst

from trainprobe.migrate.text import decode


def migrate(*words) -> dict:
    done = subprocess.run([sys.executable, "-m", "trainprobe", "migrate", "--json", *words], capture_output=True)
    assert done.returncode in (0, 1), done.stderr.decode()
    return json.loads(done.stdout)


def parses(path: pathlib.Path) -> None:
    if path.suffix == ".py":
        try:
            ast.parse(path.read_bytes())
        except SyntaxError:
            libcst.parse_module(path.read_bytes())  # newer syntax than this interpreter's
    elif path.suffix in (".ipynb", ".json"):
        json.loads(path.read_bytes())
    elif path.suffix == ".sh":
        subprocess.run(["bash", "-n", path], check=True)


def check(checkout: pathlib.Path, to: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        output = pathlib.Path(scratch, "out")
        began = time.perf_counter()
        result = migrate(checkout, "--to", to, "-o", output)
        seconds = time.perf_counter() - began
        edited = {pathlib.Path(place["file"]) for place in result["rewritten"]}
        for copy in (path for path in output.rglob("*") if path.is_file() and not path.is_symlink()):
            source = checkout / copy.relative_to(output)
            assert (copy.read_bytes() != source.read_bytes()) == (source in edited), source
            if source in edited:
                parses(copy)
        again = migrate(output, "--to", to, "--diff")
        assert not again["changed"], again["diff"][:4000]
    unread = [own for own in result["findings"] if own["code"] == "unreadable" or "safely" in own["advice"]]
    print(
        f"{checkout.name} --to {to}: {result['lines']:,} lines in {seconds:.1f} s, "
        f"{seconds / result['lines'] * 1e6:.0f} s a million; {len(result['rewritten']):,} places rewritten in "
        f"{len(edited)} files; {len({own['file'] for own in unread})} files given up",
        flush=True,
    )


def sample(count: int, checkouts: list[pathlib.Path]) -> None:
    """Equally from each, since one may have most of the edits."""
    drawn = []
    for number, checkout in enumerate(checkouts):
        places = [(to, own) for to in ("npu", "any") for own in migrate(checkout, "--to", to, "--diff")["rewritten"]]
        drawn += random.Random(2).sample(places, len(range(number, count, len(checkouts))))
    for to, place in drawn:
        lines = decode(pathlib.Path(place["file"]).read_bytes())[0].splitlines()
        print(f"--- {to} {place['file']}:{place['line']} {place['op']}")
        print(*(line.strip() for line in lines[max(place["line"] - 3, 0) : place["line"] + 2]), sep="\n")
        print("=>", place["evidence"].get("becomes"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--sample":
        sample(int(sys.argv[2]), list(map(pathlib.Path, sys.argv[3:])))
    else:
        for name in sys.argv[1:]:
            for target in ("npu", "any"):
                check(pathlib.Path(name), target)
