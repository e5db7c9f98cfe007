"""A tool of your own: how fast is each size of matrix product in a profile? Usage: matmul_speed.py TRACES"""

import collections
import sys

import trainprobe

records = {}  # by id: a kernel's parents lead to its operator
time, calls = collections.Counter(), collections.Counter()
has_kernels = any(trainprobe.records(sys.argv[1], "kernel"))


def product_around(record):
    while record is not None and record.name not in ("aten::mm", "aten::addmm"):
        record = records.get(record.parent)
    return record


for record in trainprobe.records(sys.argv[1], ["operator", "runtime", "kernel"]):
    records[record.id] = record
    if (product := product_around(record)) and product.shapes:
        left, right = [shape.split(",") for shape in product.shapes.split(";") if "," in shape][-2:]
        size = (int(left[0]), int(left[1]), int(right[1]))
        calls[size] += record is product
        if record.kind == "kernel" if has_kernels else record is product:
            time[size] += record.duration_ns

for (m, k, n), nanoseconds in time.most_common(10):
    speed = 2 * m * k * n * calls[m, k, n] / nanoseconds
    print(f"{f'{m} x {k} x {n}':<24}{calls[m, k, n]:>6} calls{nanoseconds / 1e6:>10.2f} ms{speed:>10.1f} GFLOP/s")
