"""Damages one file of a subject at a time, and runs the commands that read it, under a cap on memory and time.

python -m tests.stress.damage ROUNDS [SUBJECT...]    prints each case that hangs, raises, or matches falsely
"""

import collections
import contextlib
import io
import json
import os
import pathlib
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile

import numpy as np

from tests.profiling import simulated
from trainprobe.cli.main import main
from trainprobe.errors import TrainprobeError
from trainprobe.train.data.indexed import TokenFile, write_token_file

ROOT = pathlib.Path(__file__).parents[2]
STORED = ROOT / "tests/store/version1"
SECONDS, MEMORY = 20, 4 << 30
ODD_VALUES = [None, True, -1, 0, 2**63, 1e308, "", "x", [], {}, [None], {"a": None}]
ODD_WORDS = [b"", b"-1", b"9" * 30, b"NaN", b"$(", b"${", b"'", b'"', b"\0", b"\xff", b"((" * 300, b"<<E\n", b"\\"]
SCRIPT = b"""#!/bin/bash
export CUDA_VISIBLE_DEVICES=0,1; N=${N:-4}; A=(a b "c d")
f() { for i in $(seq 1 $N); do X="$X ${A[1]/b/$i}"; done; }
case $N in 4|5) f ;; *) exit 1 ;; esac
while [ $N -gt 0 ]; do N=$((N - 1)); done
if [[ -n "$X" ]]; then torchrun --nproc-per-node $((2 ** 3)) t.py --lr 1e-3 --x "$X" --device cuda; fi
"""
VIEW = "view {} --html {out}/page.html"
# The commands for each subject. {} is its damaged copy.
COMMANDS = {
    "target": ["compare {stored}/bench {} -o {out}/report", "overflow {}", "migrate {}", VIEW],
    "prechecked": ["precheck {} -o {out}/report", "compare {}"],
    "monitored": ["monitor {} --csv {out}/a.csv", "compare {stored}/monitored {}", VIEW],
    "killed": ["monitor {}", "watch {} --once"],
    "profile": ["analyze {} -o {out}/report", VIEW],
    "memory": ["memory {} --tables {out}/report", VIEW],
    "launch": ["diagnose {}", VIEW],
    "checkpoint-00000002": ["compare {stored}/checkpoint-00000002 {}", "export {} -o {out}/model"],
    "pack": ["config_check -c {stored}/bench.zip {}/a.zip -o {out}/report"],
    "kineto": ["analyze {}", VIEW],
    "ascend": ["analyze {}", VIEW],
    "script": ["config_check -d {}/a.sh {}/a.yaml -o {out}/a.zip", "migrate {} -o {out}/ported"],
    "tokens": ["tokens {}/a"],
}


def make(subject, folder):
    if (STORED / subject).is_dir():
        shutil.copytree(STORED / subject, folder)
        return
    folder.mkdir()
    if subject == "pack":
        shutil.copy(STORED / "cmp.zip", folder / "a.zip")
    elif subject == "script":
        (folder / "a.sh").write_bytes(SCRIPT)
        shutil.copy(ROOT / "examples/pretrain.yaml", folder / "a.yaml")
        shutil.copy(ROOT / "examples/cuda/train.py", folder)
    elif subject == "tokens":
        write_token_file(str(folder / "a"), [np.arange(9), np.arange(30)], 100)
    else:
        getattr(simulated.healthy(steps=2), f"write_{subject}")(folder)


def with_odd_value(document, chance):
    if not isinstance(document, dict | list) or not document or chance.random() < 0.05:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(document) if isinstance(document, dict) else range(len(document)))
    if chance.random() < 0.1:
        del document[key]
    else:
        document[key] = with_odd_value(document[key], chance)
    return document


def damaged(data, chance):
    place = chance.randrange(len(data) + 1)
    if data.startswith(b"PK") and chance.random() < 0.8:
        source, packed = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
        chosen = chance.choice(source.namelist())
        with zipfile.ZipFile(packed, "w") as archive:
            for name in source.namelist():
                archive.writestr(name, damaged(source.read(name), chance) if name == chosen else source.read(name))
        return packed.getvalue()
    if chance.random() < 0.75:
        with contextlib.suppress(ValueError):
            # Without its checksum, as in format version 1, the odd value reaches the reader.
            content = json.loads(data.replace(b'"checksum"', b'"unchecked"'))
            return json.dumps(with_odd_value(content, chance)).encode()
    if data.isascii() and (words := list(re.finditer(rb"\w+", data))) and chance.random() < 0.7:
        word = chance.choice(words)
        return data[: word.start()] + chance.choice(ODD_WORDS) + data[word.end() :]
    changed = [data[:place] + chance.randbytes(size) + data[place + size :] for size in (1, 1, 1, 4, 64)]
    return chance.choice([b"", data[:place], data[:place] + bytes(len(data) - place), data + data[place:], *changed])


class TooSlow(BaseException):
    pass


def run(words):
    if words[0] != "tokens":
        return main(words)
    with contextlib.suppress(TrainprobeError):
        tokens = TokenFile(words[1])
        tokens.check_index()
        tokens.check_tokens(slice(0, tokens.token_count), 100, -1)
    return 0


def fault_of(words):
    said = io.StringIO()
    signal.alarm(SECONDS)
    try:
        with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
            code = run(words)
    except (Exception, TooSlow) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if "/src/trainprobe/" in frame.filename]
        places = " < ".join(f"{frame.filename.partition('/trainprobe/')[2]}:{frame.lineno}" for frame in own[:-4:-1])
        return f"{type(error).__name__} at {places}"
    finally:
        signal.alarm(0)
    if "internal error" in said.getvalue() or "Traceback" in said.getvalue():
        return said.getvalue()[-300:]
    return "a false match" if code == 0 and words[:2] == ["compare", f"{STORED}/bench"] else None


def stress(subject, rounds):
    # Each pre-check starts a process that imports PyTorch.
    for seed in range(min(rounds, 60) if subject == "prechecked" else rounds):
        with tempfile.TemporaryDirectory() as scratch:
            chance, folder = random.Random(f"{subject} {seed}"), pathlib.Path(scratch, "subject")
            make(subject, folder)
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            file = files[seed % len(files)]
            file.unlink() if chance.random() < 0.04 else file.write_bytes(damaged(file.read_bytes(), chance))
            for command in COMMANDS[subject]:
                words = [word.format(folder, stored=STORED, out=scratch) for word in command.split()]
                if fault := fault_of(words):
                    yield fault, f"{words[0]} of {subject}, seed {seed}, {file.name}"


def too_slow(number, frame):
    raise TooSlow


if __name__ == "__main__":
    os.environ |= {"TRAINPROBE_DEBUG": "1", "TRAINPROBE_CACHE": "off"}
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    signal.signal(signal.SIGALRM, too_slow)
    cases = collections.defaultdict(list)
    for name in sys.argv[2:] or COMMANDS:
        for found, case in stress(name, int(sys.argv[1])):
            cases[found].append(case)
    for found, own in cases.items():
        print(f"{found} ({len(own)} times, first in {own[0]})")
    sys.exit(bool(cases))
