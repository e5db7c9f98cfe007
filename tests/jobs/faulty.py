"""A DDP job that fails as it is told to: `faulty.py FAULT RANK`. A comment marks the line that is to be blamed."""

import atexit
import ctypes
import datetime
import gc
import os
import resource
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist

fault = sys.argv[1] if len(sys.argv) > 1 else "none"
rank = int(os.environ["RANK"])
culprit = int(sys.argv[2]) if len(sys.argv) > 2 else -1
STEPS, FAULTY_STEP = 6, 3


def strikes(name, step):
    return fault == name and rank == culprit and step == FAULTY_STEP


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if strikes("stuck-loader", step):
            time.sleep(600)
        if strikes("loader-exception", step):
            raise KeyError("no such sample")  # loader-exception
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 10 + rank))


def broken_graph(x):
    torch._dynamo.graph_break()  # graph-build
    return x


def go_wrong(step):
    if strikes("exception-then-abort", step):
        atexit.register(os.abort)
        raise ValueError("a bad batch")  # exception-then-abort
    if strikes("exception", step) or (strikes("once", step) and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"):
        raise ValueError("a bad batch")  # exception
    if strikes("finally", step):
        try:
            raise ValueError("a bad batch")  # finally
        finally:
            dist.barrier()
    if strikes("exit-message", step):
        sys.exit("shard 3 is empty")
    if fault == "pipeline":
        if rank > 0:
            dist.recv(torch.ones(4), rank - 1)
        if rank == 0 and not strikes("pipeline", step):
            dist.send(torch.ones(4), 1)
        dist.recv(torch.ones(4), 1) if rank == 0 else dist.send(torch.ones(4), 0)  # pipeline
    if strikes("sigkill", step):
        torch.ones(7, 5).cos()  # sigkill
        os.kill(os.getpid(), signal.SIGKILL)
    if strikes("segfault", step):
        ctypes.string_at(0)  # segfault
    if strikes("exit-code", step):
        os._exit(7)
    if strikes("stopped", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    if strikes("host-memory", step):
        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
        torch.empty(1 << 36)  # host-memory
    if strikes("graph-build", step):
        torch.compile(broken_graph, fullgraph=True, backend="eager")(torch.ones(1))
    if strikes("holds-gil", step):
        ctypes.PyDLL(None).sleep(600)  # holds-gil
    if strikes("sleeps", step):
        time.sleep(600)  # sleeps
    if strikes("slow", step):
        deadline = time.time() + 7
        while time.time() < deadline:  # one long call at a time, with nothing printed
            sum(range(10**8))
    if fault == "slow":
        time.sleep(1)
    if fault in ("waits", "children") and step == FAULTY_STEP:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("child", child.pid, "of", os.getpid(), flush=True)
        dist.barrier()
        if rank == culprit:
            os.kill(os.getpid(), signal.SIGKILL)
        while True:
            dist.barrier()
            time.sleep(0.1)


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(os.environ.get("TIMEOUT", 120))))
if fault == "exit-message":
    try:
        import no_such_tracker  # noqa: F401
    except ImportError:
        sys.excepthook(*sys.exc_info())  # printed, and survived
print(f"rank {dist.get_rank()} of {dist.get_world_size()}, local {os.environ['LOCAL_RANK']}")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=int("loader" in fault))
for step, batch in enumerate(loader):  # stuck-loader
    go_wrong(step)
    if strikes("leaves-early", step):
        sys.exit(0)
    if strikes("fewer-batches", step):
        break
    loss = model(batch * (torch.nan if strikes("nan", step) else 1)).square().mean()
    loss.backward()
    total = loss.detach().repeat(6 if strikes("shapes", step) else 4)
    if strikes("other-collective", step):
        dist.broadcast(total, 0)  # other-collective
    elif not strikes("skips", step):
        dist.all_reduce(total)  # skips, shapes
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {total[0].item().hex()}")
dist.barrier()  # fewer-batches
del model  # while DDP holds the group, gloo's threads outlive the interpreter, and may abort it
gc.collect()
dist.destroy_process_group()
