"""Public projects that train only on CUDA, on the CPU: after `--to any`, and unedited under `--run`.

python -m benchmarks.migrating_projects FOLDER

FOLDER holds checkouts named nanoGPT (karpathy), examples (pytorch) and moco (facebookresearch). MoCo needs torchvision.
"""

import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

import numpy as np

TRAINPROBE = [sys.executable, "-m", "trainprobe"]
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
NANO = (
    "train.py --dataset=tiny --n_layer=2 --n_head=2 --n_embd=32 --block_size=32 --batch_size=4 --max_iters=4 "
    "--eval_iters=1 --gradient_accumulation_steps=2 --warmup_iters=1"
)
JOBS = [
    ("nanoGPT", f"{NANO} --compile=False"),
    ("nanoGPT", f"{TORCHRUN} {NANO} --compile=False"),
    ("nanoGPT", NANO),
    ("examples/distributed/ddp-tutorial-series", "single_gpu.py 1 1"),
    ("examples/distributed/ddp-tutorial-series", f"{TORCHRUN} multigpu_torchrun.py 1 1"),
    (
        "moco",  # its accuracy() calls view() in a way that PyTorch now allows for a batch of one only
        "main_moco.py images -a resnet18 -j 0 -b 1 --epochs 1 --moco-k 16 --seed 1 --multiprocessing-distributed "
        "--world-size 1 --rank 0 --dist-url tcp://127.0.0.1:29617",
    ),
]


def add_data(project: pathlib.Path) -> None:
    numbers = np.random.default_rng(0)
    if (project / "data").is_dir():
        (project / "data/tiny").mkdir()
        for name in ("train", "val"):
            numbers.integers(0, 64, 10_000, np.uint16).tofile(project / f"data/tiny/{name}.bin")
    elif (project / "main_moco.py").exists():
        from PIL import Image

        (project / "images/train/a").mkdir(parents=True)
        for number in range(16):
            Image.fromarray(numbers.integers(0, 256, (64, 64, 3), np.uint8)).save(
                project / f"images/train/a/{number}.png"
            )


def run(words: list, folder: pathlib.Path) -> subprocess.CompletedProcess:
    return subprocess.run([*TRAINPROBE, *words], cwd=folder, capture_output=True, text=True)


def check(source: pathlib.Path, job: str, scratch: pathlib.Path) -> None:
    shutil.copytree(source, scratch / "source")
    add_data(scratch / "source")
    run(["migrate", "source", "--to", "any", "-o", "ported"], scratch)
    run(["record", "-o", "../plain", "--", *job.split()], scratch / "source")
    assert not list(scratch.glob("plain/rank0/step1")), "it trains without CUDA"
    for name, before in (("ported", []), ("source", [*TRAINPROBE, "migrate", "--run", "--"])):
        done = run(["record", "--deterministic", "-o", f"../{name}-run", "--", *before, *job.split()], scratch / name)
        assert done.returncode == 0, f"{name}: {done.stderr[-4000:]}"
    result = json.loads(run(["compare", "--json", "ported-run", "source-run"], scratch).stdout)
    print(f"{result['verdict']:<10}{source.name}: {job}", *(f"\n    {own['message']}" for own in result["findings"]))


if __name__ == "__main__":
    for path, words in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            check(pathlib.Path(sys.argv[1], path), words, pathlib.Path(folder))
