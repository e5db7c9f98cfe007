"""Scores trainprobe and msprobe on real launch scripts, against the arguments that bash really passes.

Give it checkouts of the projects. It takes every script that reaches a launcher with at least three arguments.
Each runs in bubblewrap, on a copy, with no network, and with stand-ins for the launchers.
"""

import collections
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

from benchmarks import peer
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.scripts import read_script

LAUNCHERS = ["torchrun", "msrun", "deepspeed", "accelerate", "python", "python3", "llamafactory-cli"]
HARMLESS = (
    "bash sh cat date dirname basename realpath readlink mkdir sed grep awk cut tr wc seq expr tee ls "
    "head tail whoami hostname env nohup touch "
).split()
STAND_IN = '#!/bin/bash\nprintf "%s\\0" "$@" $\'\\1\' >> "$CALLS"\n'
PEER = """
import json, sys
from msprobe.core.config_check.utils.hyperparameter_parser import ShellParser
json.dump([ShellParser().run(path) for path in json.load(sys.stdin)], open(sys.argv[1], "w"))
"""


def passed_by_bash(script: pathlib.Path, checkout: pathlib.Path, scratch: pathlib.Path) -> dict[str, str]:
    calls = pathlib.Path(os.environ["CALLS"])
    calls.write_text("")
    sandbox = ["--ro-bind", "/", "/", "--dev", "/dev", "--bind", scratch, scratch, "--unshare-all", "--die-with-parent"]
    try:
        command = [BUBBLEWRAP, *sandbox, "--chdir", checkout, "bash", script]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    except subprocess.TimeoutExpired:
        return {}
    launches = [call.split("\0")[:-1] for call in calls.read_text(errors="replace").split("\1\0")]
    return max(map(by_name, launches), key=len)


def by_name(words: list[str]) -> dict[str, str]:
    """Written apart from the product's own reading of a command line."""
    found: dict[str, list[str]] = {}
    values, seen_program = None, False
    for word in words:
        if word in ("-m", "--module") and not seen_program:
            values = None
        elif re.match(r"--?[A-Za-z_]", word) and " " not in word.partition("=")[0]:
            name, equals, value = word.lstrip("-").partition("=")
            found[name.replace("-", "_")] = [value] if equals else []
            values = None if equals else found[name.replace("-", "_")]
        elif word.endswith(".py") and "=" not in word and not seen_program:
            values, seen_program = None, True
        elif re.match(r"\+*[A-Za-z_][\w./@-]*=", word) and values != []:
            name, _, value = word.lstrip("+").partition("=")
            found[name.replace("-", "_")], values = [value], None
        elif values is not None:
            values.append(word)
    return {name: as_text(values or True) for name, values in found.items()}


def as_text(value: object) -> str:
    return " ".join(value) if isinstance(value, list) else str(value)


def score(truth: dict[str, str], read: dict[str, str | None], counts: collections.Counter, script: object) -> None:
    """In `read`, None stands for a value that is reported as unresolved."""
    has_doubts = any(value is None and name not in truth for name, value in read.items())
    for name in truth.keys() | {name for name, value in read.items() if value is not None}:
        if read.get(name) == truth.get(name):
            outcome = "right"
        elif read.get(name) is None and (name in read or has_doubts):
            outcome = "unresolved"
        else:
            outcome = "wrong" if name in read else "missed"
        counts[outcome] += 1
        if outcome != "right" and script:
            print(outcome, script, name, repr(truth.get(name)), repr(read.get(name)), file=sys.stderr)


def ours(script: pathlib.Path) -> dict[str, str | None]:
    try:
        settings = read_script(str(script), Redactor()).settings
    except TrainprobeError:
        return {"refused": None}
    # The other settings are those of further commands, of files that the script writes, and words with no name.
    return {
        setting.name.replace("-", "_"): None if setting.unresolved else as_text(setting.value)
        for setting in settings
        if setting.unresolved
        or not (
            re.match(r"program$|argument \d|command \d+:", setting.name) or setting.file.endswith((".json", ".yaml"))
        )
    }


def measure(source: pathlib.Path, scratch: pathlib.Path) -> list[collections.Counter]:
    checkout = shutil.copytree(source, scratch / "checkout", symlinks=True, ignore=shutil.ignore_patterns(".git"))
    os.chdir(checkout)
    counts, truths = [collections.Counter(), collections.Counter()], {}
    for script in sorted(filter(pathlib.Path.is_file, checkout.rglob("*.sh"))):
        script.write_bytes(script.read_bytes().replace(b"\r\n", b"\n"))  # bash would pass the CR on
        read = ours(script)
        if len(truth := passed_by_bash(script, checkout, scratch)) >= 3:
            truths[str(script)] = truth
            score(truth, read, counts[0], script.relative_to(checkout))
            counts[0].update(scripts=1, arguments=len(truth))
    command = [peer.PYTHON, "-c", PEER, scratch / "peer.json"]
    subprocess.run(command, input=json.dumps(list(truths)), text=True, capture_output=True, check=True)
    for truth, read in zip(truths.values(), json.loads((scratch / "peer.json").read_text()), strict=True):
        theirs = {name.replace("-", "_"): as_text(value).strip("\"'") for name, value in read.items()}
        score(truth, theirs, counts[1], None)
    os.chdir(scratch)
    shutil.rmtree(checkout)
    return counts


def main() -> None:
    sources = [pathlib.Path(name).resolve() for name in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as name:
        scratch = pathlib.Path(name)
        (programs := scratch / ".local/bin").mkdir(parents=True)  # some scripts name it in full
        for program in HARMLESS:
            (programs / program).symlink_to(shutil.which(program))
        for launcher in LAUNCHERS:
            (programs / launcher).write_text(STAND_IN)
            (programs / launcher).chmod(0o755)
        os.environ.clear()
        os.environ.update(PATH=str(programs), HOME=name, USER="user", CALLS=str(scratch / "calls"))
        rows = {source.name: measure(source, scratch) for source in sources}
    rows["All"] = [sum((counts[tool] for counts in rows.values()), collections.Counter()) for tool in (0, 1)]
    print("| | Scripts | Arguments | Right | Unresolved | Wrong or missed | msprobe right | Wrong | Missed |")
    print("|---" * 9 + "|")
    for label, (own, theirs) in rows.items():
        total = own["arguments"]
        cells = [
            own["scripts"],
            f"{total:,}",
            f"{own['right'] / total:.1%}",
            own["unresolved"],
            own["wrong"] + own["missed"],
        ]
        cells += [f"{theirs['right'] / total:.1%}", f"{theirs['wrong']:,}", f"{theirs['missed']:,}"]
        print(f"| {label} |", " | ".join(map(str, cells)), "|")


BUBBLEWRAP = shutil.which("bwrap")
if __name__ == "__main__":
    if not (BUBBLEWRAP and sys.argv[1:]):
        sys.exit("install bubblewrap, and name the checkouts to read")
    main()
