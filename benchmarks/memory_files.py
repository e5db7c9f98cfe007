"""The totals of real snapshots and Ascend tables, read plainly, beside what `trainprobe memory` says.

python -m benchmarks.memory_files FILE...

A snapshot states its totals at the end only. So its peak is checked by the rule that sizes each block: with the file's
own sizes withheld, the blocks that are still live at the end must get those sizes.
"""

import csv
import os
import sys
from unittest import mock

import trainprobe
from trainprobe.analysis.memory import snapshots
from trainprobe.formats.plain_pickles import read_plain_pickle


def snapshot(path: str) -> dict[str, tuple[float, float]]:
    segments = [segment for segment in read_plain_pickle(path)["segments"] if segment["device"] == 0]
    peak, sized, real = trainprobe.explain_memory(path, rank=0).peak, [], snapshots._granted_sizes

    def withheld(blocks, entries, segments, known, padding):
        sizes = real(blocks, entries, segments, {}, padding)[1]
        rows = [row for row in known if blocks[row].born]
        sized.append((sum(sizes[row] == known[row] for row in rows), len(rows)))
        return real(blocks, entries, segments, known, padding)

    with mock.patch.object(snapshots, "_granted_sizes", withheld):
        snapshots.read_snapshot(path)
    return {
        "allocated": (peak["final_bytes"], sum(segment["allocated_size"] for segment in segments)),
        "reserved": (peak["final_reserved_bytes"], sum(segment["total_size"] for segment in segments)),
        "blocks sized rightly": max(sized[:2]),
    }


def ascend(path: str) -> dict[str, tuple[float, float]]:
    with open(path, newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["Component"] == "PTA+GE"]
    peak = trainprobe.explain_memory(os.path.dirname(path)).peak
    return {
        name: (peak[figure], max(float(row[column]) for row in rows) * 2**20)
        for name, figure, column in [
            ("peak", "bytes", "Total Allocated(MB)"),
            ("reserved", "reserved_bytes", "Total Reserved(MB)"),
        ]
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        pairs = (ascend if name.endswith(".csv") else snapshot)(name)
        print(name[-70:], *(f"{label} {ours:,.0f} of {own:,.0f};" for label, (ours, own) in pairs.items()))
