"""A job with the two ConfigChecker snippets. Each argument after the first names a pack, and what to plant in it."""

import gc
import os
import pathlib
import sys

from trainprobe import ConfigChecker


def train(folder, plant):
    ConfigChecker.apply_patches("pytorch")
    import torch

    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    batches = torch.randn(3, 8, 16) + int(os.environ.get("RANK", 0))
    os.environ["HCCL_DETERMINISTIC"] = "true" if plant == "env" else "false"
    (folder / "train.sh").write_text(
        f"LAYERS={4 if plant == 'hyperparameters' else 2}\ntorchrun t.py --layers $LAYERS\n"
    )
    packages = folder / f"packages-{plant}/peft-0.dist-info"
    packages.mkdir(parents=True)
    (packages / "METADATA").write_text(f"Name: peft\nVersion: {'0.2' if plant == 'pip' else '0.1'}\n")
    sys.path.insert(0, str(packages.parent))
    # DDP copies rank 0's weights as it starts, which would undo what is planted.
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if torch.distributed.is_initialized() else model
    if plant == "dataset" and is_last_rank:
        batches[1] = batches[1].flip(0)
    if plant == "weights" and is_last_rank:
        model[2].weight.data[1, 3] += 1e-3
    if plant == "random" and is_last_rank:
        torch.rand(1)
    pack = str(folder.parent / f"{plant}.zip")
    ConfigChecker(model=model, shell_path=[str(folder / "train.sh")], output_zip_path=pack, fmk="")
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        wrapped(batch).square().mean().backward()
        optimizer.step()


if "RANK" in os.environ:
    import torch

    torch.distributed.init_process_group("gloo")
scratch = pathlib.Path(sys.argv[1]) / f"scratch{os.environ.get('RANK', '')}"
scratch.mkdir(exist_ok=True)
for name in sys.argv[2:]:
    train(scratch, name)
if "RANK" in os.environ:
    gc.collect()  # while DDP holds the group, gloo's threads outlive the interpreter, and may abort it
    torch.distributed.destroy_process_group()
