"""job.py FOLDER: a DDP training that files in FOLDER slow down, hold up and end. It mostly sleeps."""

import os
import pathlib
import sys
import time

import torch
import torch.distributed as dist

FOLDER, RANK = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.25 if (FOLDER / f"starve{RANK}").exists() else 0.02)
            yield torch.randn(8, 16)


def main():
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    (FOLDER / f"pid{RANK}").write_text(str(os.getpid()))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with open(FOLDER / f"losses{RANK}", "w", buffering=1) as losses:
        for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
            time.sleep(0.4 if (FOLDER / f"slow{RANK}").exists() else 0.15)
            while (FOLDER / f"hold{RANK}").exists():
                time.sleep(0.1)  # planted: hold
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item().hex(), file=losses)
            dist.all_reduce(is_over := torch.tensor(float((FOLDER / "end").exists())))
            if is_over:
                break
    dist.destroy_process_group()
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits


if __name__ == "__main__":
    main()
