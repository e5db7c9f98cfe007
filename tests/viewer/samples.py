"""Real runs of small jobs, each made when a test first asks for it."""

import contextlib
import io
import runpy

import torch
import torch.nn.functional as F

import trainprobe
from tests.by_token import cases
from tests.following.jobs import follow
from tests.memory import leaky
from tests.precheck.kernels import Wrong, WrongKernels
from tests.profiling.simulated import healthy
from tests.profiling.test_ascend import waiting_job
from tests.runs import ROOT, Lambda, cli, fit, mlp, run_command
from tests.suite.faults import scaled
from tests.suite.kernels import Kernel
from tests.utilisation import models

STORED = ROOT / "tests/store/version1"
MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
DEMO = runpy.run_path(str(ROOT / "examples/demo/train.py"))


def train(gelu="none", steps=2, edit=None, before_step=None, passes=1, rows=4):
    torch.manual_seed(0)
    model = DEMO["Transformer"](gelu)
    if edit:
        edit(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        if before_step:
            before_step(model, step)
        for windows in (torch.randint(16, (rows, 1)) + torch.arange(65)).chunk(passes):
            (F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()) / passes).backward()
        optimizer.step()
        optimizer.zero_grad()


def logs(model):
    model.norm.register_forward_hook(lambda module, inputs, output: output.detach().std().item() and None)


def takes_a_root(model):
    model.blocks[1].mlp.act = Lambda(lambda x: x.sqrt())


def blows_up(model, step):
    if step in (30, 31):
        model.blocks[1].mlp.down.weight.data *= -4096 if step == 30 else -1 / 4096


def marked_up(function):
    """Its module, and the file that calls the operator, have markup for names."""
    model = mlp()
    last = Lambda(eval(compile(f"lambda x: x.{function}()", f"/{MARKUP}.py", "eval")))
    model.add_module(MARKUP, torch.nn.Sequential(torch.nn.Linear(8, 8), last))
    fit(model, 2)


def collected(collector, job, *arguments, options=None, **more):
    def make(folder):
        with getattr(trainprobe, collector)(folder, **(options or {})):
            job(*arguments, **more)

    return make


class Samples:
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, name):
        if not (self.folder / name).exists():
            MAKERS[name](self.folder / name)
        return self.folder / name


def prechecked(folder):
    with trainprobe.record(folder, tensors=True), WrongKernels(Wrong(None, "gelu", scaled(0.01), "gelu")):
        fit(mlp(), 1)
    assert cli("precheck", folder)[0] == 1


def served(folder):
    with trainprobe.profile(folder, steps="all"), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(ROOT / "examples/serve.py"), run_name="__main__")


def gpu(folder):
    for rank in range(2):
        healthy(rank, 2).write_kineto(folder)


def npu(folder):
    for rank in range(3):
        waiting_job(folder, rank, 3, 19, [20, 20, 5 if rank == 1 else 20])


class Attention(torch.nn.Module):
    def __init__(self, scale, mask):
        super().__init__()
        self.query, self.key, self.scale, self.mask = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16), scale, mask

    def forward(self, x):
        scores = self.query(x) @ self.key(x).mT
        scores = scores / self.scale if self.scale else scores
        scores = scores + torch.full((12, 12), self.mask).triu(1) if self.mask else scores
        return (scores * 0.5 * torch.arange(12.0).flip(0)).softmax(-1) @ x


def attend(scale=4.0, mask=0.0):
    """With a mask of -inf, the second product of one line makes the NaN."""
    torch.manual_seed(0)
    fit(torch.nn.Sequential(Attention(scale, mask), torch.nn.Linear(16, 8)), 2)


def poisons(model, step):
    if step == 3:
        model.blocks[1].mlp.up.weight.data[0, 0] = float("nan")


def small(steps):
    fit(mlp(), steps, lambda model, x: model(x * (1 + 9 * torch.rand(()))).square().mean())


def followed(folder):
    def change(model):
        model.layers[0].mlp.act.approximate, model.layers[1].norm1.eps = "tanh", 1e-3

    kernel = Kernel("gelu_backward", "layers.1.mlp.act", scaled(0.04), backward=True)
    follow(folder, follower={"change": change, "kernel": kernel})


def rollouts(folder):
    with trainprobe.record(folder):
        cases.served(torch.float32, cases.changed("blocks.1.attention", window=10))()


def selfchecked(folder):
    assert (
        run_command(
            "selfcheck", "-o", folder, ROOT / "tests/jobs/selfchecked.py", "alone", "mask-lost", f"{folder}.pt"
        ).returncode
        == 1
    )


def mixture(folder):
    model, loss_of = models.language_model("qwen3_moe")
    with trainprobe.profile(folder, steps="1-2"):
        models.train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 0.1))


MAKERS = {
    "scaled": collected("record", attend),
    "unscaled": collected("record", attend, None),
    "masked": collected("record", attend, mask=float("-inf")),
    "poisoned": collected("monitor", train, steps=8, rows=1, before_step=poisons, options={"interval": 1}),
    "short": collected("monitor", small, 150, options={"interval": 1, "recordings": 0}),
    "long": collected("monitor", small, 450, options={"interval": 1, "recordings": 0}),
    "light": collected("monitor", small, 20, options={"light": True}),
    "bench": collected("record", train),
    "ported": collected("record", train, "tanh", edit=logs),
    "accumulated": collected("record", train, "tanh", passes=2),
    "nan": collected("record", train, steps=1, edit=takes_a_root),
    "markup_bench": collected("record", marked_up, "tanh"),
    "markup_target": collected("record", marked_up, "sigmoid"),
    "markup_profile": collected("profile", marked_up, "tanh", options={"steps": "1"}),
    "markup_memory": collected("memory", marked_up, "tanh"),
    "markup_health": collected("monitor", marked_up, "tanh", options={"interval": 1}),
    "profile": collected("profile", train, steps=4, options={"steps": "2-3"}),
    "slower": collected("profile", train, steps=4, rows=32, options={"steps": "2-3"}),
    "leak": collected("memory", leaky.train, "hook"),
    "calm": collected("monitor", train, steps=40, rows=1, options={"interval": 1, "recordings": 0}),
    "spike": collected(
        "monitor", train, steps=40, rows=1, before_step=blows_up, options={"interval": 1, "recordings": 0}
    ),
    **{make.__name__: make for make in (prechecked, served, gpu, npu, followed, rollouts, selfchecked, mixture)},
}
