"""The ports train: on the CPU, on the simulated accelerator, and unedited under `--run`."""

import ast
import re
import subprocess
import sys
import textwrap
import zipfile

import pytest

import trainprobe
from tests.migrate.sources import body
from tests.runs import ROOT, cli, command, run_command
from tests.simulated import environment, run_python
from trainprobe.migrate.python.rules.hints import FUSED
from trainprobe.migrate.support import choose_release

PROJECT = ROOT / "examples/cuda"


def ported(folder, to):
    assert cli("migrate", PROJECT, "--to", to, "-o", folder / to)[0] == 0
    return folder / to / "train.py"


def losses(done, device):
    assert done.returncode == 0, done.stderr
    found = [float(loss) for loss in re.findall(rf"loss (\S+) on {device}", done.stdout)]
    assert len(found) == 8 and found[-1] < 0.8 * found[0]
    return found


@pytest.mark.parametrize(
    "launcher", [[], pytest.param(["torchrun", "--standalone", "--nproc-per-node=2"], marks=pytest.mark.acceptance)]
)
def test_the_neutral_port_and_the_redirected_source_match(tmp_path, launcher):
    first = run_command("record", "-o", tmp_path / "a", "--", *launcher, ported(tmp_path, "any"))
    redirected = command("migrate", "--run", "--", *launcher, PROJECT / "train.py")
    second = run_command("record", "-o", tmp_path / "b", "--", *redirected)
    assert losses(first, "cpu") == losses(second, "cpu")
    assert second.stderr.count("CUDA calls go to the CPU") == 1
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").verdict == "match"


def test_both_ports_train_on_the_simulated_device_and_the_source_does_not(tmp_path):
    program = "import torch_npu, runpy, sys\nfor path in sys.argv[1:]:\n sys.argv = [path]; runpy.run_path(path)"
    done = run_python("-c", program, ported(tmp_path, "npu"), ported(tmp_path, "any"), PROJECT / "train.py")
    lines = done.stdout.splitlines()
    assert len(lines) == 16 and lines[:8] == lines[8:] and lines[7].endswith("on npu"), done.stderr
    assert "this script needs CUDA" in done.stderr


def test_the_other_edits_run_on_the_simulated_device():
    source = """
        import torch.distributed as dist
        from torch.profiler import ProfilerActivity, profile
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        torch.cuda.nvtx.range_push("a")
        with profile(activities=[ProfilerActivity.CPU]):
            x = torch.cuda.FloatTensor([1, 2]) + torch.ones(2).to(0) + torch.ones(2, device=torch.device("cuda", 0))
        print(x.is_cuda, x.sum().item(), dist.get_backend(), dist.is_nccl_available())
        x + torch.ones(2)
    """
    done = run_python("-c", f"import torch, torch_npu\n{body(source)}")
    assert done.stdout.split() == ["True", "7.0", "hccl", "True"] and "two devices" in done.stderr, done.stderr


def test_redirected_calls_and_the_jobs_exit_code(tmp_path):
    source = """
        import io, sys, torch
        from torch.cuda.amp import autocast
        x = torch.cuda.FloatTensor([1, 2]).pin_memory().cuda(0, non_blocking=True).type("torch.cuda.DoubleTensor")
        assert x.is_cuda and x.dtype == torch.float64 and x.new_ones(1, device="cuda:3").item() == 1
        with torch.device("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), autocast():
            layer = torch.nn.LazyLinear(2, device=torch.device("cuda", torch.cuda.current_device())).to("cuda")
            assert layer(torch.rand(3, generator=torch.Generator("cuda"))).dtype == torch.bfloat16
        torch.save(x, file := io.BytesIO())
        assert torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0").equal(x)
        loader = torch.utils.data.DataLoader([x], pin_memory=True)  # PyTorch itself must hear the truth
        assert next(iter(loader)).shape == (1, 2) and torch.cuda.is_available()

        @torch.jit.script
        def scripted(n: int):
            return torch.zeros(n) + 1

        sys.exit(int(scripted(7).sum()))
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(source))
    done = run_command("migrate", "--run", tmp_path / "a.py")
    assert done.returncode == 7, done.stderr


@pytest.mark.acceptance
def test_on_an_npu_the_vendors_transfer_does_the_redirecting():
    program = "import sys, torch; print('torch_npu.contrib' in sys.modules, torch.ones(1).cuda().device)"
    done = run_command("migrate", "--run", sys.executable, "-c", program, **environment())
    assert (done.stdout, done.stderr) == ("True npu:0\n", "")


@pytest.mark.acceptance
def test_each_name_that_can_be_written_is_in_the_released_package(tmp_path):
    """By another way than the table's script: in the wheel, the module of the name must bind it."""
    import torch

    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path, "torch-npu==2.12.0"]
    subprocess.run(download, check=True)
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))

    def binds(module, name):
        paths = [f"torch_npu/{module.replace('.', '/')}{end}" for end in (".py", "/__init__.py")]
        inner = f"torch_npu/{module.replace('.', '/')}/{name}"
        if {f"{inner}.py", f"{inner}/__init__.py"} & set(wheel.namelist()):
            return True
        nodes = ast.walk(ast.parse(wheel.read(next(path for path in paths if path in wheel.namelist()))))
        fields = ("name", "asname", "id", "value")
        return any(getattr(node, field, None) == name for node in nodes for field in fields)

    modules = ["cuda", "cuda.amp", "cuda.memory", "cuda.random", "cuda.nvtx", "cuda.streams", "cuda.graphs", "profiler"]
    source = "\n".join(
        f"f(torch.{own}.{name})" for own in modules for name in dir(eval(f"torch.{own}", {"torch": torch}))
    )
    written = set(
        re.findall(r"torch(?:_npu)?\.(npu\.[\w.]+)|torch_npu\.(profiler\.\w+)", body(source, release="2.12.0"))
    )
    names = {"".join(pair) for pair in written} | {name[10:] for name in FUSED.values() if ".optim." in name}
    assert len(names) > 90 and choose_release("2.12.0").version == "26.1.0"
    assert not [name for name in names if not binds(*name.rsplit(".", 1))]
    everything = b"".join(wheel.read(path) for path in wheel.namelist() if path.endswith(".py")).decode()
    assert all(name.rpartition(".")[2] in everything for name in [*FUSED.values(), "is_hccl_available"])
