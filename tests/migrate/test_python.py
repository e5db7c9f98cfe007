"""What the rules make of Python source."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.migrate.sources import body, listed, rewritten

ON_CPU = 'None if _DEVICE == "cpu" else'
# The source, and what `--to npu` and `--to any` make of it. None: it stays.
EDITS = [
    ("x.cuda()", "x.npu()", "x.to(_DEVICE)"),
    ("x.cuda(0, True)", "x.npu(0, True)", "x.to(_device(0), non_blocking=True)"),
    ("x.cuda(non_blocking=True)", "x.npu(non_blocking=True)", "x.to(_DEVICE, non_blocking=True)"),
    ("x.cuda(device=a.gpu)", "x.npu(device=a.gpu)", "x.to(device=_device(a.gpu) or _DEVICE)"),
    ("x.cuda(*options)", "x.npu(*options)", None),
    ("y = (x  # why\n  .cuda( ))", "y = (x  # why\n  .npu( ))", "y = (x  # why\n  .to( _DEVICE))"),
    ("n = 1 + x.is_cuda", "n = 1 + x.is_npu", "n = 1 + (x.device.type == _DEVICE_UNLESS_CPU)"),
    ("assert not x.is_cuda", "assert not x.is_npu", "assert not (x.device.type == _DEVICE_UNLESS_CPU)"),
    ("assert x.is_cuda", "assert x.is_npu", "assert x.device.type == _DEVICE"),
    ("if not x.is_cuda: raise E", "if not x.is_npu: raise E", "if not (x.device.type == _DEVICE): raise E"),
    ("if device == 'cuda': f()", "if device == 'npu': f()", "if device == _DEVICE_UNLESS_CPU: f()"),
    ("bind = backend == 'nccl'", "bind = backend == 'hccl'", "bind = backend == _BACKEND_UNLESS_CPU"),
    (
        "skipUnless(torch.cuda.is_available())",
        "skipUnless(torch.npu.is_available())",
        "skipUnless(torch.accelerator.is_available())",
    ),
    ("x.pin_memory().cuda()", "x.pin_memory().npu()", "_pinned(x).to(_DEVICE)"),
    ("torch.ones(1, pin_memory=True)", None, 'torch.ones(1, pin_memory=_DEVICE != "cpu")'),
    ("x.to('cuda:1')", "x.to('npu:1')", "x.to(_device(1))"),
    ("torch.device('cuda', n)", "torch.device('npu', n)", "torch.device(_device(n) or _DEVICE)"),
    ("x.to('cuda:%d' % n)", "x.to('npu:%d' % n)", "x.to(_device(n))"),
    ("x.to('cuda:' + str(n))", "x.to('npu:' + str(n))", "x.to(_device(str(n)))"),
    ("x.to('cuda:{}'.format(n))", "x.to('npu:{}'.format(n))", "x.to(_device(n))"),
    (
        "x.to(f'cuda:{torch.cuda.current_device()}')",
        "x.to(f'npu:{torch.npu.current_device()}')",
        "x.to(_device(_accelerator.current_device()))",
    ),
    ("at = 'cuda'\ntorch.load(p, at)", "at = 'npu'\ntorch.load(p, at)", "at = _DEVICE\ntorch.load(p, at)"),
    ("def f(device='cuda'): pass", "def f(device='npu'): pass", "def f(device=_DEVICE): pass"),
    ("c = {'device': 'cuda'}", "c = {'device': 'npu'}", "c = {'device': _DEVICE}"),
    ("d = os.getenv('DEVICE', 'cuda')", "d = os.getenv('DEVICE', 'npu')", "d = os.getenv('DEVICE', _DEVICE)"),
    ("ok = device.startswith('cuda')", "ok = device.startswith('npu')", "ok = device.startswith(_DEVICE)"),
    ("ok = x.device.type == 'cuda'", "ok = x.device.type == 'npu'", "ok = x.device.type == _DEVICE_UNLESS_CPU"),
    ("match device:\n  case 'cuda': pass", "match device:\n  case 'npu': pass", None),
    ("torch.autocast('cuda')", "torch.autocast('npu')", "torch.autocast(_DEVICE)"),
    ("torch.cuda.amp.GradScaler()", "torch.npu.amp.GradScaler()", "_accelerator.amp.GradScaler()"),
    ("x.type(torch.cuda.FloatTensor)", "x.type(torch.npu.FloatTensor)", "x.type(_accelerator.FloatTensor)"),
    ("x.type('torch.cuda.IntTensor')", "x.type('torch.npu.IntTensor')", 'x.type(_tensor_type("IntTensor"))'),
    ("torch.cuda.nvtx.range_pop()", "torch.npu.mstx.range_pop()", "_nvtx.range_pop()"),
    ("g = torch.cuda.CUDAGraph()", "g = torch.npu.NPUGraph()", None),
    ("backend = 'NCCL'", "backend = 'hccl'", "backend = _BACKEND"),
    ("b = torch.distributed.Backend.NCCL", 'b = "hccl"', "b = _BACKEND"),
    (
        "backend = 'cpu:gloo,cuda:nccl'",
        "backend = 'cpu:gloo,npu:hccl'",
        'backend = ("gloo" if _DEVICE == "cpu" else f"cpu:gloo,{_DEVICE}:{_BACKEND}")',
    ),
    ("x.to(local_rank)", None, "x.to(_device(local_rank))"),
    ("dev = rank % 8\nx.to(dev)", None, "dev = rank % 8\nx.to(_device(dev))"),
    ("torch.distributed.barrier(device_ids=[r])", None, f"torch.distributed.barrier(device_ids={ON_CPU} [r])"),
    (
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0'",
        "os.environ['ASCEND_RT_VISIBLE_DEVICES'] = '0'",
        "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['ASCEND_RT_VISIBLE_DEVICES'] = '0'",
    ),
    (
        "import torch as th\nth.cuda.synchronize()",
        "import torch as th\nth.npu.synchronize()",
        "import torch as th\n_accelerator.synchronize()",
    ),
    (
        "gpu = torch.cuda\ngpu.empty_cache()",
        "gpu = torch.cuda\ntorch_npu.npu.empty_cache()",
        "gpu = torch.cuda\n_accelerator.empty_cache()",
    ),
    (
        "sync = torch.cuda.synchronize\nsync()",
        "sync = torch.npu.synchronize\nsync()",
        "sync = _accelerator.synchronize\nsync()",
    ),
    (
        "from torch.cuda.amp import autocast as cast\ncast()",
        "from torch_npu.npu.amp import autocast as cast\ncast()",
        "cast = _accelerator.amp.autocast\ncast()",
    ),
    (
        "from torch.profiler import ProfilerActivity as A, record_function\na = A.CUDA",
        "from torch.profiler import record_function\nfrom torch_npu.profiler import ProfilerActivity as A\na = A.NPU",
        "from torch.profiler import ProfilerActivity as A, record_function\na = _ACTIVITY",
    ),
    ("é = 'ü'; x.cuda()", "é = 'ü'; x.npu()", "é = 'ü'; x.to(_DEVICE)"),
    ("type T = int\nx.cuda()", "type T = int\nx.npu()", "type T = int\nx.to(_DEVICE)"),
]


@pytest.mark.parametrize(("source", "on_npu", "on_any"), EDITS)
def test_an_edit(source, on_npu, on_any):
    assert (body(source), body(source, "any")) == (on_npu or source, on_any or source)


LEFT_ALONE = [
    '"""Call x.cuda() and torch.cuda.synchronize()."""  # device = "cuda"',
    'print("cuda"); log("no cuda device"); url = "https://x/cuda"; raise Error("nccl")',
    "cuda = 3\nprint(cuda, args.cuda, use_cuda, args.is_cuda)",
    "parser.add_argument('--no-cuda', dest='cuda')",
    "def f(torch):\n    return torch.cuda.device_count",
    "def f():\n    torch = Mine()\n    return torch.cuda.synchronize()",
    "from mine import cuda\ncuda.synchronize()",
    "import mine\nmine.cuda()",
    "class Job:\n    def cuda(self):\n        pass\n    def run(self):\n        self.cuda()\n"
    "Job().cuda()\njob = Job()\njob.cuda()",
    "quantizer.cuda(x, meta=m)",
    "x.to(torch.float16); x.to(dtype); x.to(other.device)",
    "try:\n    f()\nexcept torch.cuda.OutOfMemoryError:\n    pass",
]


@pytest.mark.parametrize("source", LEFT_ALONE)
@pytest.mark.parametrize("to", ["npu", "any"])
def test_what_only_mentions_cuda_is_neither_edited_nor_listed(source, to):
    assert (body(source, to), listed(source, to)) == (source, [])


NOT_GUESSED = [
    ("kind = 'cuda'", "unsure"),
    ("from xgboost import XGBClassifier\nXGBClassifier(device='cuda')", "unsure"),
    ("class Job:\n    def cuda(self): pass\ndef f(x):\n    x.cuda()", "unsure"),
    ("major, _ = torch.cuda.get_device_capability()", "cuda-api"),
    ("n = torch.cuda.get_device_properties(0).multi_processor_count", "cuda-api"),
    ("from torch.cuda import *", "cuda-api"),
    ("new = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8", "cuda-branch"),
    ("if torch.cuda.is_available():\n    import apex\n    torch.cuda.synchronize()", "cuda-branch"),
    ("def f(x):\n    if not x.is_cuda:\n        return slow(x)\n    return add_kernel[grid](x)", "cuda-branch"),
    ("def has_cuda():\n    return torch.cuda.is_available()\nif has_cuda():\n    x.cuda()", "cuda-branch"),
    ("d = torch.device('npu' if torch.npu.is_available() else 'cuda')", "cuda-branch"),
    ("fast = x.device.type in ('cuda', 'xpu')", "cuda-branch"),
    ("seed = {'cuda': torch.cuda.manual_seed}", "cuda-branch"),
]


@pytest.mark.parametrize(("source", "code"), NOT_GUESSED)
@pytest.mark.parametrize("to", ["npu", "any"])
def test_what_cannot_be_rewritten_safely_is_listed(source, code, to):
    assert body(source, to) == source
    assert code in dict(listed(source, to))


FOUND = [
    ("from torch import nn\nnn.DataParallel(m)", "unsupported-api", "torch.nn.DataParallel"),
    ("from torch import poisson as draw\ndraw(x)", "unsupported-api", "torch.poisson"),
    ("torch.brand_new(x)", "unknown-api", "torch.brand_new"),
    ("torch.matmul(a, b)", "limited-api", "torch.matmul"),
    ("torch.zeros(\n    3,\n    dtype=torch.double)", "unsupported-dtype", "torch.zeros"),
    ("x.double()", "unsupported-dtype", ".double()"),
    ("from flash_attn.ops import x", "cuda-library", "flash_attn"),
    ("def f():\n    import bitsandbytes as bnb", "cuda-library", "bitsandbytes"),
    ("from numba import cuda", "cuda-library", "numba.cuda"),
    ("import triton\n@triton.jit\ndef add(x): pass", "triton-kernel", "triton.jit"),
    (
        "from torch.utils.cpp_extension import CUDAExtension as E\nE('a')",
        "cuda-extension",
        "torch.utils.cpp_extension.CUDAExtension",
    ),
    ("os.environ['NCCL_IB_DISABLE'] = '1'", "cuda-variable", "NCCL_IB_DISABLE"),
    ("with torch.profiler.profile() as p:\n    f()\np.key_averages()", "cuda-profiler", "torch.profiler.profile"),
    ("def f(x):\n    v = x.pow(2).mean(-1)\n    return x * torch.rsqrt(v)", "fused-operator", "RMS norm"),
    ("import torch.nn.functional as F\ny = F.silu(a) * b", "fused-operator", "SwiGLU"),
    ("y = q * cos + rotate_half(q) * sin", "fused-operator", "rotary embedding"),
    ("def f(q, k):\n    s = q @ k.mT\n    s = s.softmax(-1)\n    return s @ k", "fused-operator", "attention"),
    ("i = mask.nonzero()", "dynamic-shape", "nonzero"),
    ("y = x[x > 0]", "dynamic-shape", "indexing with a mask"),
    ("b = tokenizer(texts, padding='longest')", "dynamic-shape", "padding to the longest sample"),
]


@pytest.mark.parametrize(("source", "code", "op"), FOUND)
def test_an_obstacle_is_found(source, code, op):
    assert (code, op) in listed(source)


def test_healthy_code_has_no_finding():
    assert not listed("""
        import numpy as np
        def norm(x):
            x = x - x.mean(-1)
            x[x > 9] = 0
            return np.unique(x), torch.zeros(3, dtype=torch.float32), x * torch.rsqrt(x.pow(2).mean(-1))
    """)


def test_only_names_that_the_release_has_are_written():
    assert body("torch.cuda.nvtx.range_pop()", release="7.3.1") == "torch.cuda.nvtx.range_pop()"
    source = "os.getenv('TORCH_NCCL_BLOCKING_WAIT')"
    assert body(source, release="7.3.1") == "os.getenv('HCCL_BLOCKING_WAIT')"
    assert body(source, release="26.1.0") == "os.getenv('TORCH_HCCL_BLOCKING_WAIT')"


def test_the_definitions_follow_the_docstring_and_the_variables_that_precede_torch():
    source = '"""Doc."""\nfrom __future__ import annotations\nx.cuda()\n'
    assert rewritten(source, "any").startswith(source.removesuffix("x.cuda()\n") + "\nimport torch\n\n# Runs")
    new = rewritten("import os\nos.environ['A'] = '1'\nimport torch\nimport sys\nx.cuda()\n", "any")
    assert new.startswith("import os\nos.environ['A'] = '1'\nimport torch\nimport sys\n\n# Runs")


def test_the_users_names_are_not_taken_and_later_code_extends_the_definitions():
    first = rewritten("import torch\n_device = 5\nx = torch.ones(1).cuda(0)\n", "any")
    second = rewritten(first + "torch.cuda.synchronize()\n", "any")
    exec(second, names := {})
    assert (names["_device"], names["x"].item(), second.count("# Runs on")) == (5, 1, 1)


def test_every_stand_in_runs_from_the_written_definitions():
    source = """
        import torch
        from torch import cuda
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        start.record()
        side = cuda.Stream()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side), cuda.device(0), cuda.nvtx.range("a"), cuda.amp.autocast():
            y = cuda.FloatTensor([[1, 2]]) @ torch.ones(2, 1, device=cuda.current_device())
        end.record()
        cuda.set_rng_state(cuda.get_rng_state())
        kinds = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=kinds):
            memory = cuda.get_device_properties(0).total_memory, cuda.max_memory_allocated()
        took = start.elapsed_time(end)
    """
    exec(rewritten(textwrap.dedent(source), "any"), names := {})
    assert (names["y"].item(), names["y"].element_size(), names["memory"][1]) == (3, 2, 0)
    assert names["took"] > 0 and names["memory"][0] > 1 << 28


PIECES = [source for source, *_ in EDITS + NOT_GUESSED + FOUND if "*" not in source and "type T" not in source]
HEADINGS = ["", "def f():", "class C:", "if ready:", "for i in steps:", "with lock:", "async def g():"]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(HEADINGS), st.sampled_from(PIECES), st.booleans()), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["npu", "any"]),
)
def test_any_mix_compiles_keeps_its_comments_and_is_stable(parts, newline, to):
    blocks = ["import os, torch"]
    for number, (heading, piece, is_padded) in enumerate(parts):
        lines = f"a = [\n 1]\n\nb = 2\n{piece}\nc = 3" if is_padded else piece
        blocks.append(f"# note {number}\n{heading}\n{textwrap.indent(lines, chr(9) * bool(heading))}")
    source = "\n".join(blocks).replace("\n", newline)
    new = rewritten(source, to)
    compile(new, "new.py", "exec")
    assert all(f"# note {number}{newline}" in new for number in range(len(parts)))
    assert new.count("\n") == new.count(newline)
