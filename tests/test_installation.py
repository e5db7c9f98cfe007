"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.runs import ROOT

OLDEST_TORCH = "torch==2.1.0"


def run(*words, cwd=None, expect=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=cwd, env=environment)
    assert done.returncode == expect and "training goes on" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def environment_with(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", *requirements)
    return folder / "bin"


def lend_pytorch(programs):
    """This environment's packages go last on the other's path; its .pth files, and so our hook, do not."""
    site = run(programs / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    with open(f"{site}/zz_borrowed.pth", "w") as file:
        file.write(sysconfig.get_path("purelib"))


def main_job(programs, folder):
    shutil.copy(ROOT / "examples/demo/train.py", folder)
    run(programs / "trainprobe", "record", "-o", "bench", "train.py", cwd=folder)
    run(programs / "trainprobe", "record", "-o", "target", "train.py", "--ported", cwd=folder)
    result = json.loads(run(programs / "trainprobe", "compare", "bench", "target", "--json", cwd=folder, expect=1))
    assert (result["origin"]["module"], result["origin"]["op"]) == ("blocks.0.mlp.act", "torch.nn.functional.gelu")
    run(programs / "trainprobe", "monitor", "-o", "watched", "--interval", "1", "--save-batch", "train.py", cwd=folder)
    assert "HEALTHY" in run(programs / "trainprobe", "monitor", "watched", cwd=folder)
    assert str(programs.parent) in run(programs / "python", "-c", "import trainprobe; print(trainprobe.__file__)")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # through the source archive
    return next(folder.glob("*.whl"))


def test_the_wheel_compares_with_no_framework_and_records_with_one(wheel, tmp_path):
    programs = environment_with(tmp_path / "env", wheel)
    run(programs / "python", "-c", "import torch", expect=1)
    stored = ROOT / "tests/store/version1"
    run(programs / "trainprobe", "compare", stored / "bench", stored / "target", "-o", tmp_path / "report", expect=1)
    assert (tmp_path / "report/reproduce.py").exists()
    assert "page/graph.js" in (tmp_path / "report/report.html").read_text()
    (tmp_path / "train.sh").write_text("torchrun t.py --lr 1e-4")
    assert '"lr": "1e-4"' in run(programs / "trainprobe", "config_check", "-d", "train.sh", "--json", cwd=tmp_path)
    run(programs / "trainprobe", "config_check", "-c", stored / "bench.zip", stored / "bench.zip", cwd=tmp_path)
    run(programs / "trainprobe", "train", "--config", ROOT / "examples/pretrain.yaml", cwd=tmp_path, expect=2)
    lend_pytorch(programs)
    main_job(programs, tmp_path)


@pytest.mark.acceptance
def test_installing_from_a_git_url(tmp_path):
    programs = environment_with(tmp_path / "env", f"git+file://{ROOT}")
    lend_pytorch(programs)
    main_job(programs, tmp_path)


@pytest.mark.acceptance
def test_the_oldest_pytorch(wheel, tmp_path):
    """PyTorch 2.1 has wheels for Python 3.8 to 3.11. The recorder's own tests run on it too."""
    for_tests = "pytest", "hypothesis", "jsonschema"
    programs = environment_with(tmp_path / "env", OLDEST_TORCH, "numpy<2", *for_tests, f"{wheel}[watch]")
    main_job(programs, tmp_path)
    tests = ["tests/collect/test_capture.py", "tests/collect/test_distributed.py"]
    tests += ["tests/fingerprints/test_definition.py", "tests/fingerprints/test_ways.py"]
    # This one comes first, since the others must hold after torch.compile has taken the optimizers' hooks off.
    tests[:0] = ["tests/collect/test_compiler.py"]
    tests += ["tests/memory/test_leaks.py", "tests/watching/test_detectors.py", "tests/configcheck/test_checker.py"]
    tests += [f"tests/launch/test_failures.py::test_diagnosis_mode[{fault}]" for fault in ("sigkill", "shapes")]
    run(programs / "python", "-m", "pytest", "-p", "no:cacheprovider", *tests, cwd=ROOT)
