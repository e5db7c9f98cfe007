"""Each command that reads something, on a usual input and on ten times as much: its time, and its peak memory.

The inputs come from the demo's transformer. Traces, ranks, logs and repositories have benchmarks of their own too.
"""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).parents[1]
JOB = """
import runpy, sys, torch
demo = runpy.run_path(sys.argv[1])
torch.manual_seed(0)
model = demo["Transformer"](gelu="none")
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[2])):
    tokens = torch.randint(128, (1, 65))
    torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def timed(*words, codes=(0, 1)) -> str:
    began = time.perf_counter()
    words = [sys.executable, "-m", "trainprobe", *map(str, words)]
    environment = os.environ | {"TRAINPROBE_CACHE": "off"}
    process = subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in codes, words
    return f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss >> 10} MB"


def measure(times: int, folder: pathlib.Path) -> dict[str, str]:
    def collect(name, steps, *options):
        job = [sys.executable, "-c", JOB, ROOT / "examples/demo/train.py", steps * times + 1]
        timed(name, "-o", folder / name, *options, "--", *job, codes=[0])
        return folder / name

    recorded = collect("record", 3, f"--steps=1-{3 * times}")
    checked = collect("precheck", 3, f"--steps=1-{3 * times}")
    profiled = collect("profile", 5, f"--steps=1-{5 * times}")
    monitored, tracked = collect("monitor", 200), collect("memory", 10, "--steps=all")
    for number in range(20 * times):
        shutil.copytree(ROOT / "examples/cuda", folder / f"project/{number}")
    (folder / "logs").mkdir()
    for rank in range(8 * times):
        shutil.copy(ROOT / f"tests/store/version1/launch/worker_{rank % 2}.log", folder / f"logs/worker_{rank}.log")
    (folder / "a.sh").write_text("torchrun t.py" + "".join(f" \\\n --a{n} {n}" for n in range(200 * times)))
    return {
        "`migrate`, 40 files": timed("migrate", folder / "project", "-o", folder / "ported"),
        "`config_check -d`, 200 arguments": timed("config_check", "-d", folder / "a.sh", "-o", folder / "a.zip"),
        "`config_check -c`, the same": timed("config_check", "-c", *[folder / "a.zip"] * 2, "-o", folder / "result"),
        "`diagnose`, 8 logs": timed("diagnose", folder / "logs"),
        "`compare`, 3 steps": timed("compare", recorded, recorded),
        "`overflow`, the same": timed("overflow", recorded),
        "`precheck`, the same": timed("precheck", checked),
        "`view --html`, the same": timed("view", recorded, recorded, "--html", folder / "a.html"),
        "`monitor`, 200 steps": timed("monitor", monitored),
        "`analyze`, 5 steps": timed("analyze", profiled),
        "`memory`, 10 steps": timed("memory", tracked),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        usual, tenfold = measure(1, pathlib.Path(first)), measure(10, pathlib.Path(second))
    for name in usual:
        print(f"| {name} | {usual[name]} | {tenfold[name]} |")
