"""Comparing checkpoints that the real libraries wrote."""

import argparse
import csv
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.runs import cli
from tests.train.configs import tiny, write_corpus
from tests.train.ranks import on_ranks
from trainprobe import Trainer, TrainprobeError
from trainprobe.analysis.compare.engine import compare_paths
from trainprobe.analysis.compare.options import Options
from trainprobe.formats.checkpoints.detection import open_checkpoint


def model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12)) for _ in range(3)]
    return nn.Sequential(nn.Embedding(31, 12), *blocks, nn.Linear(12, 5))


def weights():
    return {name: tensor.clone() for name, tensor in model().state_dict().items()}


def _sharded_folder(tensors, path):
    path.mkdir()
    files = {name: f"model-{place % 2}.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file({name: tensors[name] for name in tensors if files[name] == file}, path / file)
    index = json.dumps({"weight_map": files}, indent=1).replace("\n", "\r\n")
    (path / "model.safetensors.index.json").write_bytes(index.encode("utf-8-sig"))
    torch.save({}, path / "training_args.bin")


def _distributed(tensors, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"model": tensors, "epoch": 3}, checkpoint_id=path, no_dist=True)


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "folder": _sharded_folder,
    "torch": lambda tensors, path: torch.save({"state_dict": tensors, "args": argparse.Namespace(lr=1)}, path),
    "legacy": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "distributed": _distributed,
}


@pytest.fixture
def save(tmp_path):
    def write(tensors, form="safetensors"):
        path = tmp_path / f"saved{len(os.listdir(tmp_path))}"
        WRITERS[form](tensors, path)
        return path

    return write


def compare(*words):
    code, output, _ = cli("compare", *words, "--json")
    result = json.loads(output)
    assert code == {"match": 0, "diverged": 1, "inconclusive": 2}[result["verdict"]]
    return result


def errors(result):
    return [finding["message"] for finding in result["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_matches_and_shows_one_wrong_element(form, save):
    bench, changed = save(weights()), weights()
    result = compare(bench, save(weights(), form))
    assert (result["verdict"], result["findings"], result["compared"]["tensors"]) == ("match", [], 15)
    changed["2.0.weight"][7, 3] += 1e-4
    result = compare(bench, save(changed, form))
    assert result["origin"]["module"].endswith("2.0") and result["origin"]["phase"] == "weight"
    assert [finding["evidence"]["elements"]["worst_index"] for finding in result["findings"]] == [[7, 3]]


@pytest.mark.parametrize("form", WRITERS)
def test_every_dtype_and_view_reads_as_pytorch_does(form, save):
    base = torch.arange(-60.0, 60).reshape(10, 12) / 7
    kinds = "float64 float16 bfloat16 int64 int8 bool complex64".split()
    tensors = {kind: base.to(getattr(torch, kind)) for kind in kinds}
    tensors |= {"scalar": base[3, 4].clone(), "empty": base[:0].clone()}
    if form != "legacy":
        tensors |= {
            k: torch.arange(256, dtype=torch.uint8).view(getattr(torch, k)) for k in ("float8_e4m3fn", "float8_e5m2")
        }
    if form in ("torch", "legacy", "distributed"):
        tensors |= {"strided": base.T[2::3, 1:], "expanded": base[4].expand(3, 12), "weight": nn.Parameter(base)}
    found = {name.rpartition(".")[2]: tensor for name, tensor in open_checkpoint(str(save(tensors, form))).items()}
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (found[name].shape, f"torch.{found[name].dtype}") == (tensor.shape, str(tensor.dtype))
        np.testing.assert_array_equal(found[name].read(), tensor.detach().to(torch.complex128).numpy())


def _save_shards(path):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    dcp.save({"model": fully_shard(model()).state_dict()}, checkpoint_id=path)


def test_shards_of_real_ranks_are_put_together(save, tmp_path):
    on_ranks(2, _save_shards, tmp_path / "sharded")
    assert compare(save(weights()), tmp_path / "sharded")["compared"]["statuses"] == {"equal": 15}
    (tmp_path / "sharded/__1_0.distcp").unlink()
    assert "__1_0.distcp: No such file" in errors(compare(save(weights()), tmp_path / "sharded"))[0]


_MINDSPORE = """
import sys, mindspore as ms, safetensors.numpy
from mindspore.train import serialization
serialization.SLICE_SIZE = 1  # KiB, so that a small tensor is written in parts
spelled = {".1.weight": ".1.gamma", ".1.bias": ".1.beta"}
arrays = safetensors.numpy.load_file(sys.argv[1])
tensors = {"network." + n[:1] + spelled.get(n[1:], n[1:]): ms.Tensor(v) for n, v in arrays.items()}
listed = [{"name": name, "data": tensor} for name, tensor in tensors.items()]
ms.save_checkpoint(listed, sys.argv[2] + "/plain.ckpt", append_dict={"epoch_num": 3, "note": "text"}, crc_check=True)
ms.save_checkpoint([{**e, "data": e["data"].astype(ms.bfloat16)} for e in listed], sys.argv[2] + "/half.ckpt")
"""


def test_mindspores_own_files(save, tmp_path):
    bench, changed = save(weights()), weights()
    subprocess.run([sys.executable, "-c", _MINDSPORE, bench, tmp_path], check=True, capture_output=True)
    assert compare(bench, tmp_path / "plain.ckpt")["compared"]["statuses"] == {"equal": 15, "only in target": 1}
    assert [compare(bench, tmp_path / name)["verdict"] for name in ("plain.ckpt", "half.ckpt")] == ["match"] * 2
    changed["3.1.weight"][0] = 2
    assert compare(save(changed), tmp_path / "half.ckpt")["origin"]["module"] == "network.3.1"
    data = (tmp_path / "plain.ckpt").read_bytes()
    for name, damaged in {"ends early": data[:900], "has changed": data[:200] + b"1234" + data[204:]}.items():
        (tmp_path / "damaged.ckpt").write_bytes(damaged)
        assert name in errors(compare(bench, tmp_path / "damaged.ckpt"))[0]


def test_the_trainers_checkpoint_against_its_export_and_a_later_one(tmp_path):
    config = tiny(write_corpus(tmp_path / "corpus"), tmp_path / "out", "moe")
    Trainer(config, overrides={"training.steps": 2, "checkpoint.save_interleaved_steps": 1}).train()
    assert cli("export", tmp_path / "out", "-o", tmp_path / "exported", "--dtype", "bfloat16")[0] == 0
    result = compare(tmp_path / "out", tmp_path / "exported")
    assert (result["verdict"], {f["code"] for f in result["findings"]}) == (
        "match",
        {"tensor-missing", "precision-differs"},
    )
    assert compare(tmp_path / "out/checkpoints/checkpoint-00000001", tmp_path / "out")["origin"]["phase"] == "weight"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_a_dtypes_rounding_is_allowed_and_no_more(dtype, save):
    tensors = {"large": torch.randn(500, 400, generator=torch.manual_seed(1)), "tiny": torch.full((3,), 1e-7)}
    rounded = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    assert compare(save(tensors), save(rounded))["verdict"] == "match"
    tensors["large"][17, 5] += 1  # far below the rounding of the whole
    assert compare(save(tensors), save(rounded))["findings"][0]["evidence"]["tensor"] == "large"


FAULTS = {
    "only the benchmark has 2.0.bias": lambda w: w.pop("2.0.bias"),
    "only the target has 9.weight": lambda w: w.update({"9.weight": torch.ones(2)}),
    "0.weight has shape [32, 12] in the target and [31, 12]": lambda w: w.update({"0.weight": torch.ones(32, 12)}),
    "[5, 12] in the benchmark: it is transposed": lambda w: w.update({"4.weight": w["4.weight"].T.contiguous()}),
    "e+00: it is transposed": lambda w: w.update({"1.0.weight": w["1.0.weight"].T.contiguous()}),
    "3.0.bias has 1 NaN and 0 infinite values in the target": lambda w: w["3.0.bias"][:1].fill_(torch.nan),
    "1.0.weight differs by 1.0e-05": lambda w: w["1.0.weight"].mul_(1 + 1e-5),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_named(message, save):
    changed = weights()
    FAULTS[message](changed)
    (found,) = errors(compare(save(weights()), save(changed)))
    assert message in found


def test_what_is_no_fault_and_what_is_no_match(save):
    net = model()
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    net(torch.arange(4)).sum().backward()
    optimizer.step()
    tied = {f"module.{name}": tensor for name, tensor in net.state_dict().items()} | {"lm_head.weight": net[0].weight}
    torch.save({"model": tied, "optimizer": optimizer.state_dict(), "rng": np.random.get_state()}, path := save({}))
    assert compare(save(weights()), path)["verdict"] == "match"
    assert compare(save(weights()), save({"other": torch.ones(7)}))["findings"][0]["code"] == "nothing-comparable"
    assert compare(*[save({"w": torch.tensor([1, torch.nan])})] * 2)["verdict"] == "inconclusive"
    assert compare(*(save({"ids": torch.tensor([2**60 + n])}) for n in (0, 1)))["verdict"] == "diverged"
    assert (
        compare(save(weights()), save({n: t * 1.0001 for n, t in weights().items()}), "--tolerance", 1e-3)["origin"]
        is None
    )


def test_other_names_pair_by_values_and_a_mapping_overrides(save, tmp_path):
    bench, mapping = save(weights()), tmp_path / "names.yaml"
    renamed = {f"blocks.{name}".replace("weight", "w"): tensor for name, tensor in reversed(weights().items())}
    assert compare(bench, target := save(renamed), "--save-mapping", mapping)["verdict"] == "match"
    assert '"blocks.2.1.w": "2.1.weight"' in mapping.read_text()
    renamed["blocks.2.0.w"].neg_()
    assert errors(compare(bench, save(renamed))) == [
        "blocks.2.0.w (2.0.weight in the benchmark) differs by 2.0e+00: it is -1 times the benchmark's"
    ]
    mapping.write_text("version: 1\nweights: {blocks.1.0.w: 2.0.weight, blocks.2.0.w: 1.0.weight}")
    assert len(errors(compare(bench, "--mapping", mapping, target))) == 2
    mapping.write_text("version: 1\nweights: {blocks.9.w: 2.0.weight}")
    assert "which the target lacks" in errors(compare(bench, target, "--mapping", mapping))[0]


def test_the_screen_and_the_table(save, tmp_path):
    changed = weights()
    changed["1.0.weight"][2] = 0
    paths = save(weights()), save(changed, "torch")
    screen = cli("compare", *paths)[1]
    assert screen.startswith("DIVERGED") and "within [2, " in screen and "-o report" in screen and "None" not in screen
    assert cli("compare", *paths, "-o", tmp_path / "report")[0] == 1
    with open(tmp_path / "report/tensors.csv", encoding="utf-8-sig") as file:
        assert [row["bench_tensor"] for row in csv.DictReader(file) if row["status"] != "equal"] == ["1.0.weight"]


def test_memory_follows_one_tensor_and_no_framework_is_imported(save):
    flat = torch.randn(200, 50_000)
    path = save({f"w{n}": row for n, row in enumerate(flat)}, "torch")
    tracemalloc.start()
    assert compare_paths(path, path, Options()).verdict == "match"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < flat.nbytes / 8
    code = "import sys, trainprobe.cli.main as m; sys.exit(m.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "compare", path, path], check=True, capture_output=True)


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def _nested(depth):
    return {"w": torch.ones(1)} if depth == 0 else [_nested(depth - 1)]


def _as_index(path):
    path.mkdir()
    (path / ".metadata").write_bytes(pickle.dumps(_MakesAFolder(path.with_name("made"))))


BAD = {
    "only running its pickle": lambda path: torch.save({"w": _MakesAFolder(path.with_name("made"))}, path),
    "holds a 'posix.mkdir'": _as_index,
    "model.state_dict()": lambda path: torch.save(model(), path),
    "not one of torch.save's": lambda path: path.write_bytes(pickle.dumps([1])),
    "holds no tensor": lambda path: torch.save({"step": 1}, path),
    "nested over 64": lambda path: torch.save(_nested(70), path),
    "is empty": lambda path: path.write_bytes(b""),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "is no checkpoint": lambda path: path.write_text("hello"),
    "No such file": lambda path: None,
    "name two of one kind": lambda path: (path.mkdir(), (path / "run.json").write_text("{}")),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line(cause, save, tmp_path):
    BAD[cause](tmp_path / "bad.pt")
    code, _, error = cli("compare", save(weights()), tmp_path / "bad.pt")
    assert (code, error.count("\n")) == (2, 1) and cause in error
    assert not (tmp_path / "made").exists()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("samples"), {"a": torch.ones(2, 3), "b": torch.arange(3)}
    for form, write in WRITERS.items():
        write(tensors, folder / form)
    (folder / "mindspore").write_bytes(b"\n\x18\n\x01w\x12\x13\x08\x01\x12\x07Float32\x1a\x04\0\0\x80?\x08\x01")
    files = [folder / name for name in ("safetensors", "torch", "legacy", "mindspore")]
    return [(file, file) for file in files] + [
        (folder / "distributed", file) for file in (folder / "distributed").iterdir()
    ]


@given(st.integers(0, 5), st.floats(0, 1), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=3))
def test_damage_is_never_a_crash(samples, number, kept, changes):
    path, file = samples[number]
    original = file.read_bytes()
    data = bytearray(original)
    for place, byte in changes:
        data[int(place * len(data))] = byte
    file.write_bytes(data if changes else data[: int(kept * len(data))])
    try:
        compare_paths(path, path, Options())
    except TrainprobeError as error:
        assert "\n" not in str(error)
    finally:
        file.write_bytes(original)


@pytest.mark.parametrize(
    "body",
    [b"})" + b"\x85" * 400_000 + b"Ns", b"}K\x01" + b"2\x86" * 60 + b"}s", b"\x96" + (1 << 40).to_bytes(8, "little")],
    ids=["deep key", "doubling key", "claimed length"],
)
def test_a_pickle_that_would_exhaust_the_reader_is_refused(tmp_path, body):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + body + b".")
    code, _, errors = cli("compare", tmp_path / "model.pt", tmp_path / "model.pt")
    assert code == 2 and errors.count("\n") == 1


@pytest.mark.parametrize(
    ("factor", "dtype"), [(2, torch.bfloat16), (-1, torch.float32), (1.0002, torch.float32), (None, torch.float32)]
)
def test_a_constant_factor_is_named(factor, dtype, tmp_path):
    tensors = weights()
    torch.save(tensors, tmp_path / "a.pt")
    tensors["1.0.weight"] = (tensors["1.0.weight"] * (factor or torch.linspace(1, 2, 12))).to(dtype)
    torch.save(tensors, tmp_path / "b.pt")
    finding = compare(tmp_path / "a.pt", tmp_path / "b.pt")["findings"][0]
    assert finding["evidence"].get("factor") == (factor and pytest.approx(factor, 1e-3))
    assert (f"it is {factor} times" if factor else "differs by") in finding["message"]
