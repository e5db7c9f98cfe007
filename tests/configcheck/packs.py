"""Making packs, and comparing them through the command."""

import json

from tests.runs import cli
from trainprobe.store.config import Config
from trainprobe.store.pack import PackWriter

ITEMS = ("env", "pip", "dataset", "weights", "hyperparameters", "random")


def check(bench, cmp):
    """The exit code and the JSON."""
    code, out, _ = cli("config_check", "-c", bench, cmp, "-o", bench.parent / "result", "--json")
    return code, json.loads(out)


def not_passed(result):
    return {name: status for name, status in result["summary"].items() if status not in ("pass", "not collected")}


def messages(result):
    return "\n".join(finding["message"] for finding in result["findings"])


def write_pack(path, **fields):
    PackWriter(str(path)).write(Config(**{"variables": {}, "packages": {}, "stack": {}, **fields}))
    return path
