"""Comparing msprobe's dumps: small ones written out here, and those that msprobe itself makes."""

import csv
import json
import os
import re
import shutil
import subprocess
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.accuracy.test_checkpoints import compare, errors
from tests.launch.jobs import free_port, marked_line
from tests.runs import ROOT, cli
from trainprobe import TrainprobeError
from trainprobe.analysis.compare.engine import compare_paths
from trainprobe.analysis.compare.options import Options

MODES = {"statistics": ("statistics", "statistics"), "md5": ("statistics", "md5"), "tensor": ("tensor", "statistics")}


def write(path, mode="statistics", spoil=None, *, rank=0, logs=False, exact=False):
    """Four layers of tanh(x @ w), in MindSpore's form. `spoil` changes the third product."""
    folder, random = path / "step0" / f"rank{rank}", np.random.default_rng(0)
    (folder / "dump_tensor_data").mkdir(parents=True)
    data, parents, stacks = {}, {}, {}

    def described(name, values):
        statistics = values.max(), values.min(), values.mean(), np.linalg.norm(values)
        entry = {"type": "mindspore.Tensor", "dtype": "Float32", "shape": values.shape}
        entry |= dict(zip(("Max", "Min", "Mean", "Norm"), map(float, statistics), strict=True))
        if mode == "tensor":
            np.save(folder / "dump_tensor_data" / f"{name}.npy", values)
        extras = {"tensor": {"data_name": f"{name}.npy"}, "md5": {"md5": f"{zlib.crc32(values.tobytes()):08x}"}}
        return entry | extras.get(mode, {})

    def call(op, layer, line, result, *inputs):
        name = f"Mint.{op}.{sum(f'.{op}.' in key for key in data)}.forward"
        listed = [described(f"{name}.input.{n}", values) for n, values in enumerate(inputs)]
        data[name] = {"input_args": listed, "input_kwargs": {}, "output": [described(f"{name}.output.0", result)]}
        parents[name] = f"Cell.layers.{layer}.Layer.forward.0"
        stacks[name] = [f"File /job/model.py, line {line}, in construct, \n call_{line}()"]
        return result

    x = random.normal(size=(16, 24)).astype(np.float32)
    for layer in range(4):
        weight = random.normal(0, 0.2, (24, 24)).astype(np.float32)
        product = (x.astype(np.float64) @ weight).astype(np.float32) if exact else x @ weight
        product = call("matmul", layer, 10, spoil(product) if spoil and layer == 2 else product, x, weight)
        if logs:
            call("tanh", layer, 99, np.tanh(x), x)
        x = call("tanh", layer, 11, np.tanh(product), product)
        x = call("add", layer, 12, x + (shift := random.normal(size=x.shape).astype(np.float32)), x, shift)
    dump = {"task": MODES[mode][0], "level": "mix", "framework": "mindspore", "data": data}
    for name, content in {"dump": dump, "construct": parents, "stack": stacks}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return path


def place(result):
    return result["origin"] and tuple(result["origin"][name] for name in ("module", "op", "line"))


THIRD = "layers.2", "mindspore.mint.matmul", 10


@pytest.mark.parametrize("mode", MODES)
def test_extra_calls_and_rounding_are_no_fault_and_hide_none(mode, tmp_path):
    bench = write(tmp_path / "bench", mode)
    healthy = compare(bench, write(tmp_path / "healthy", mode, logs=True, exact=True))
    assert (healthy["verdict"], [f["code"] for f in healthy["findings"]]) == (
        "match",
        ["bits-differ"] * (mode == "md5"),
    )
    assert place(compare(bench, write(tmp_path / "a", mode, lambda x: x * 1.001, logs=True, exact=True))) == THIRD
    result = compare(bench, write(tmp_path / "b", mode, lambda x: np.where(x > 2, np.nan, x), exact=True))
    assert (place(result), result["findings"][0]["code"]) == (THIRD, "non-finite")


@pytest.mark.parametrize("mode", MODES)
def test_swapped_rows_need_more_than_statistics(mode, tmp_path):
    result = compare(write(tmp_path / "a", mode), write(tmp_path / "b", mode, lambda x: x[::-1].copy()))
    assert place(result) == (("layers.2", "mindspore.mint.add", 12) if mode == "statistics" else THIRD)


def test_checksums_alone(tmp_path):
    paths = [write(tmp_path / name, "md5", spoil) for name, spoil in {"a": None, "b": None, "c": np.negative}.items()]
    for file in tmp_path.glob("*/*/*/dump.json"):
        file.write_text(re.sub(r'("(Max|Min|Mean|Norm)": )[^,]+', r"\1null", file.read_text()))
    assert (compare(*paths[:2])["verdict"], place(compare(*paths[::2]))) == ("match", THIRD)


def test_ranks_paths_and_the_report(tmp_path):
    for rank in range(2):
        bench = write(tmp_path / "bench", "tensor", rank=rank)
        target = write(tmp_path / "target", "tensor", (lambda x: x * 1.001) if rank else None, rank=rank)
    for inner in ("", "step0", "step0/rank1", "step0/rank1/dump.json"):
        assert compare(bench / inner, target / inner)["origin"]["rank"] == 1
    screen = cli("compare", bench, target, "-o", tmp_path / "report")[1]
    assert "/job/model.py:10" in screen and "cosine" in screen
    with open(tmp_path / "report/calls.csv", encoding="utf-8-sig") as file:
        assert [(r["rank"], r["module"]) for r in csv.DictReader(file) if r["status"] == "origin"] == [
            ("1", "layers.2")
        ]
    shutil.rmtree(target / "step0/rank1/dump_tensor_data")  # too large to copy
    for file in target.glob("*/*/*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert place(compare(bench, target)) == THIRD
    shutil.rmtree(target / "step0/rank1")
    assert [(r := compare(bench, target))["verdict"], r["findings"][0]["code"]] == ["inconclusive", "rank-missing"]


def _edit(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {
    "dump.json is damaged": lambda file: file.write_text(file.read_text()[:500]),
    "not a JSON object": lambda file: file.write_text("[]"),
    "is not a dump of msprobe's": lambda file: file.write_text("{}"),
    "has level L2": _edit(level="L2"),
    "stack.json is damaged": lambda file: file.with_name("stack.json").write_text("[" * 100_000),
    "output.0.npy is damaged": lambda file: next(file.parent.glob("*/*output*")).write_text("x"),
    "of the same step and rank": lambda file: shutil.copytree(file.parent, file.parent.with_name("proc77")),
    "holds no dump.json": os.unlink,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_dump_gets_one_line(cause, tmp_path):
    DAMAGE[cause](write(tmp_path / "bad", "tensor") / "step0/rank0/dump.json")
    code, _, error = cli("compare", write(tmp_path / "good", "tensor"), tmp_path / "bad")
    assert (code, error.count("\n")) == (2, 1) and cause in error


def test_a_dump_with_no_calls_is_no_match(tmp_path):
    _edit(data={})(write(tmp_path / "empty") / "step0/rank0/dump.json")
    assert compare(write(tmp_path / "good"), tmp_path / "empty")["findings"][0]["code"] == "nothing-comparable"
    assert "only a run can be checked alone" in errors(compare(tmp_path / "good"))[0]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write(tmp_path_factory.mktemp("a"), "md5"), write(tmp_path_factory.mktemp("b"), "md5", exact=True)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)


@given(
    st.integers(0, 11),
    st.sampled_from(["input_args", "output"]),
    st.sampled_from("type dtype shape Max Min Mean Norm md5 data_name".split()),
    _JSON,
    st.booleans(),
)
def test_any_value_in_a_dump_is_never_a_crash(sample, number, part, key, value, swaps):
    file = sample[1] / "step0/rank0/dump.json"
    original = file.read_text()
    content = json.loads(original)
    list(content["data"].values())[number][part][0][key] = value
    file.write_text(json.dumps(content))
    try:
        json.dumps(compare_paths(*sample[:: -1 if swaps else 1], Options(on_row=len)).to_json(), allow_nan=False)
    except TrainprobeError as error:
        assert "\n" not in str(error)
    finally:
        file.write_text(original)


# The fault, its phase, and its module.
PLANTED = {
    "gelu": ("forward", "blocks.1.act"),
    "epsilon": ("forward", "blocks.1.norm"),
    "weight": ("weight", "blocks.1.up"),
    "extra": ("forward", "blocks.1"),
    "batch": ("input", "embed"),
}
JOBS = {
    "pytorch": ("msprobe", "dumped.py", ["same", "logging", "autocast"], list(PLANTED)),
    "mindspore": ("msprobe-mindspore", "dumped_mindspore.py", ["same", "logging"], list(PLANTED)[:4]),
}


@pytest.mark.acceptance
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("framework", JOBS)
def test_msprobes_own_dumps(framework, mode, level, tmp_path):
    environment, script, healthy, faults = JOBS[framework]
    python, script = ROOT / "build" / environment / "bin/python", ROOT / "tests/jobs" / script
    if not python.exists():
        pytest.skip(f"needs build/{environment}")
    names, (task, summary) = ["bench", *healthy, *faults], MODES[mode]
    for name in names:
        config = {"task": task, "dump_path": str(tmp_path / name), "level": level, task: {"summary_mode": summary}}
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    for chosen in [names] if framework == "pytorch" else [[name] for name in names]:
        done = subprocess.run([python, script, tmp_path / "{}.json", *chosen], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
    for name in healthy:
        assert (result := compare(tmp_path / "bench", tmp_path / name))["verdict"] == "match", (name, result)
    for name in faults:
        origin, (phase, module) = compare(tmp_path / "bench", tmp_path / name)["origin"], PLANTED[name]
        assert origin, name
        # L1 knows no modules. L0 sees an extra call only in the next module's input, a line further on.
        line = marked_line(script, name)
        is_later = (name, level) == ("extra", "L0")
        assert (origin["phase"], origin["module"]) == (phase, "" if level == "L1" else module), (name, origin)
        assert origin["file"] == str(script) and (
            line < origin["line"] <= line + 3 if is_later else origin["line"] == line
        )


def dump(environment, words, folder, name, task, level):
    if not (python := ROOT / "build" / environment / "bin/python").exists():
        pytest.skip(f"needs build/{environment}")
    (folder / f"{name}.json").write_text(
        json.dumps({"task": task, "dump_path": str(folder / name), "level": level, task: {}})
    )
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, [python, *words])), capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder / name


@pytest.mark.acceptance
def test_the_rank_at_fault_in_msprobes_own_dumps(tmp_path):
    def job(name):
        torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
        words = *torchrun, ROOT / "tests/jobs/dumped.py", tmp_path / "{}.json", name
        return dump("msprobe", words, tmp_path, name, "statistics", "mix")

    bench = job("bench")
    assert compare(bench, job("logging"))["verdict"] == "match"
    origin = compare(bench, job("extra"))["origin"]
    assert (origin["rank"], origin["step"], origin["module"]) == (1, 0, "blocks.1")


_PYTORCH_TWIN = """
import sys, numpy as np, torch
sys.path.insert(0, sys.argv[1])
from dumped import Block, PrecisionDebugger, nn
debugger, random = PrecisionDebugger(config_path=sys.argv[2]), np.random.default_rng(0)
class Model(nn.Module):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x
model = Model()
model.blocks = nn.ModuleList([Block(None) for _ in range(3)])
for name, weight in model.named_parameters():
    weight.data.copy_(torch.tensor(random.normal(name.endswith("norm.weight"), 0.2, weight.shape)))
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
for step in range(2):
    batch = torch.tensor(random.normal(size=(8, 32))).float()
    debugger.start(model)
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    debugger.stop()
    debugger.step()
"""


@pytest.mark.acceptance
@pytest.mark.parametrize(("task", "level"), [("tensor", "L0"), ("statistics", "mix")])
def test_a_pytorch_dump_against_a_mindspore_one(task, level, tmp_path):
    jobs = ROOT / "tests/jobs"
    bench = dump("msprobe", ["-c", _PYTORCH_TWIN, jobs, tmp_path / "bench.json"], tmp_path, "bench", task, level)
    for name, module in {"same": None, "gelu": "blocks.1.act", "weight": "blocks.1.up"}.items():
        words = jobs / "dumped_mindspore.py", tmp_path / "{}.json", name
        result = compare(bench, dump("msprobe-mindspore", words, tmp_path, name, task, level))
        assert result["origin"]["module"] == module if module else result["verdict"] == "match", result


@pytest.mark.parametrize("mode", ["statistics", "tensor"])
def test_a_constant_factor_is_named(mode, tmp_path):
    bench = write(tmp_path / "bench", mode)
    for factor in (0.5, -2, 1.001):
        finding = compare(bench, write(tmp_path / str(factor), mode, lambda x, f=factor: x * f))["findings"][0]
        assert finding["evidence"]["factor"] == pytest.approx(factor) and f"{factor} times" in finding["message"]
    assert "factor" not in compare(bench, write(tmp_path / "a", mode, lambda x: x + 0.3))["findings"][0]["evidence"]


def write_backward(path, factor, source=None, dtype="float32", hidden_factor=1):
    """A loss and its gradient, in PyTorch's form. The `source` line multiplies the loss by `factor`."""
    (folder := path / "step0/rank0").mkdir(parents=True)
    logits = np.random.default_rng(0).normal(size=(16, 24))

    def described(values, trains=True):
        statistics = np.max(values), np.min(values), np.mean(values), np.linalg.norm(values)
        entry = {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": np.shape(values), "requires_grad": trains}
        return entry | dict(zip(("Max", "Min", "Mean", "Norm"), map(float, statistics), strict=True))

    loss, seed = np.square(logits).mean(), factor * hidden_factor
    data = {"Functional.mse_loss.0.forward": {"input_args": [described(logits)], "output": [described(loss)]}}
    if source:
        operands = [described(loss), described(factor, trains=False)]
        data["Tensor.__mul__.0.forward"] = {"input_args": operands, "output": [described(loss * factor)]}
        data["Tensor.__mul__.0.backward"] = {"input": [described(1)], "output": [described(factor)]}
    data["Functional.mse_loss.0.backward"] = {"input": [described(seed)], "output": [described(seed * logits / 192)]}
    stacks = {name: [f"File /job/train.py, line 9, in main, \n {source if 'mul' in name else 'loss'}"] for name in data}
    for name, content in {"dump": {"task": "statistics", "level": "L1", "data": data}, "stack": stacks}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return path


SCALER = "scaler.scale(loss).backward()"


@pytest.mark.parametrize(
    ("bench", "target", "verdict", "factor"),
    [
        ((1,), (65536, SCALER), "match", None),
        ((1000, SCALER), (4, SCALER), "match", None),
        ((1,), (128,), "diverged", 128),
        ((1,), (128, "(loss * world_size).backward()"), "diverged", 128),
        ((1,), (64, SCALER, "float32", 128), "diverged", 128),
        ((1, None, "float16"), (1024, None, "float16"), "inconclusive", None),
    ],
)
def test_only_a_scalers_factor_is_a_loss_scale(bench, target, verdict, factor, tmp_path):
    result = compare(write_backward(tmp_path / "a", *bench), write_backward(tmp_path / "b", *target))
    assert (result["verdict"], result["findings"][0]["evidence"].get("factor")) == (verdict, factor), result
    assert factor is None or "128 times" in result["findings"][0]["message"]
