"""What a leader stores beside its weights, against msprobe's `tensor` dump of the same step."""

import json
import math
import pathlib
import sys
import tempfile
from collections.abc import Iterator

from benchmarks import peer
from benchmarks.recording import TRAINPROBE, size_of, workload
from trainprobe.store.folder import open_folder
from trainprobe.store.steps.lead import Kept, LeadReader


def entries(value: object) -> Iterator[dict]:
    if isinstance(value, dict) and "data_name" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from entries(item)


def main() -> None:
    print("| Model | Leader, weights aside | msprobe | Ratio | msprobe, weights aside | Ratio |\n" + "|---" * 6 + "|")
    for model in sys.argv[1:] or ("gpt2", "llama"):
        with tempfile.TemporaryDirectory() as name:
            scratch = pathlib.Path(name)
            prefix = [*TRAINPROBE, "record", "-o", scratch / "run", "--lead", "--steps", "1", sys.executable]
            workload(model, "none", scratch, prefix=prefix)
            items = LeadReader(open_folder(scratch / "run/rank0/step1")).index.items
            weights = {item.key: item for item in items if item.kind in (Kept.WEIGHT, Kept.STATE)}
            ours = size_of(scratch / "run") - sum(4 * math.prod(item.shape) for item in weights.values())
            workload(model, "tensor", scratch / "dump", prefix=[peer.PYTHON])
            dump, shapes = peer.dump_of(scratch / "dump", 1), {item.shape for item in weights.values()}
            names = {e["data_name"] for e in entries(json.loads(dump.read_text())) if tuple(e["shape"]) in shapes}
            whole = size_of(scratch / "dump")
            rest = whole - sum(path.stat().st_size for path in dump.parent.rglob("*.pt") if path.name in names)
        sizes = " | ".join(f"{size / 1e6:,.0f} MB | 1/{size / ours:.0f}" for size in (whole, rest))
        print(f"| {model} | {ours / 1e6:,.0f} MB | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
