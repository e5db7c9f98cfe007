"""`trainprobe migrate` on a project."""

import json
import os
import subprocess

import pytest
import torch

from tests.runs import cli
from trainprobe.migrate import writing

TRAIN = b"import torch\r\nloss = torch.ones(1).cuda()\r\nfor step in []:\r\n    loss.backward()"
PORTED = TRAIN.replace(b"torch\r", b"torch\r\nimport torch_npu\r").replace(b"cuda", b"npu")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"my train.py": TRAIN, "lib/util.py": b"x = 1 \n", "lib/data.bin": b"\0cuda", "lib/z.py": b"x.cuda()"}
    files |= {".git/hook.py": b"x.cuda()", "env/pyvenv.cfg": b"", "env/a.py": b"x.cuda()"}
    for name, data in files.items():
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_bytes(data)
    (tmp_path / "p/my train.py").chmod(0o755)
    (tmp_path / "outside.py").write_text("x = 1")
    (tmp_path / "p/link.py").symlink_to("../outside.py")
    return tmp_path / "p"


def test_the_analysis_names_file_and_line_and_touches_nothing(project):
    before = contents(project.parent)
    code, out, err = cli("migrate", "p", "--json")
    result = json.loads(out)
    assert [(own["file"], own["line"], own["code"]) for own in result["findings"]] == [
        ("p/my train.py", 2, "cuda-method"),
        ("p/lib/z.py", 1, "cuda-method"),
    ]
    assert (code, result["release"], contents(project.parent)) == (1, "v26.1.0-pytorch2.12.0", before)
    assert "trainprobe migrate p --to npu -o p-npu" in err
    assert cli("migrate", "p/lib/util.py")[0] == 0


@pytest.mark.parametrize("output", ["new/out", "p/out", "empty"])
def test_the_copy_is_the_whole_project(project, output):
    (project / "broken.py").write_text("x.cuda()\ndef (")
    os.mkdir("empty")
    before = contents(project)
    code, out, _ = cli("migrate", "p", "-o", output)
    kept = {name: data for name, data in before.items() if not name.startswith((".git", "env"))}
    assert contents(project.parent / output) == kept | {"my train.py": PORTED, "lib/z.py": b"x.npu()"}
    assert os.access(f"{output}/my train.py", os.X_OK) and before.items() <= contents(project).items()
    assert code == 1 and "p/broken.py:2" in out
    assert f"runs/ported '{output}/my train.py'" in out and "trainprobe compare runs/gpu runs/ported" in out


def test_in_place_equals_the_patch_and_a_second_pass_changes_nothing(project, capfdbinary):
    from trainprobe.cli.main import main

    subprocess.run(["cp", "-a", "p", "q"], check=True)
    assert main(["migrate", "p", "--diff"]) == 0
    subprocess.run(["git", "apply", "-"], input=capfdbinary.readouterr().out, cwd="q", check=True)
    assert cli("migrate", "p", "--in-place")[0] == 0
    assert contents(project) == contents(project.parent / "q") and (project / "my train.py").read_bytes() == PORTED
    assert (project.parent / "outside.py").read_text() == "x = 1"
    assert json.loads(cli("migrate", "p", "--in-place", "--json")[1])["changed"] == []


@pytest.mark.parametrize("options", [["--in-place"], ["-o", "out"]])
@pytest.mark.parametrize(("error", "expected"), [(KeyboardInterrupt(), 130), (OSError(28, "No space"), 2)])
def test_an_interrupted_run_leaves_nothing(project, monkeypatch, options, error, expected):
    before, real = contents(project.parent), writing._write_like

    def write(original, path, data):
        real(original, path, data[:3])
        if original.endswith("z.py"):
            raise error

    monkeypatch.setattr(writing, "_write_like", write)
    assert cli("migrate", "p", *options)[0] == expected
    assert contents(project.parent) == before and not os.path.exists("out")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a project"),
        (["missing"], "does not exist"),
        (["p/lib/data.bin"], "holds no Python"),
        (["p", "-o", "p/"], "the source itself"),
        (["p", "-o", "p/lib"], "not an empty folder"),
        (["p", "--diff", "--in-place"], "not allowed with"),
        (["p", "--release", "1.0"], "choose one of v7.3.1-pytorch2.6.0"),
        (["p", "--recorded", "p"], "run"),
        (["--run", "--"], "no command"),
        (["p", "--run", "--", "ls"], "give it alone"),
    ],
)
def test_bad_input_gets_one_line(project, words, cause):
    code, out, err = cli("migrate", *words)
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_recorded_run_shows_what_ran_inside_libraries(record, project):
    def train(dtype, pool, sizes):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), pool).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for size in sizes:
            model(torch.ones(size, 4, dtype=dtype)).sum().backward()
            optimizer.step()

    def found(*words):
        findings = json.loads(cli("migrate", "--json", *words)[1])["findings"]
        return {(own["code"], own["op"], own["module"]) for own in findings if own["code"] != "limited-api"}

    assert not found(record(train, torch.float32, torch.nn.ReLU(), [2, 2]))
    assert found("p/lib/util.py", "--recorded", record(train, torch.float64, torch.nn.MaxPool1d(2), [2, 3])) >= {
        ("unsupported-api", "torch.nn.functional.max_pool1d", "1"),
        ("unsupported-dtype", "torch.nn.functional.linear", "0"),
        ("dynamic-shape", "torch.nn.functional.linear", "0"),
    }


def test_code_behind_a_link_is_judged_and_not_edited(project):
    (project.parent / "outside.py").write_text("x.cuda()")
    code, out, _ = cli("migrate", "p", "--in-place", "--json")
    assert (code, [own["code"] for own in json.loads(out)["findings"]]) == (1, ["outside-link"])
    assert (project.parent / "outside.py").read_text() == "x.cuda()"
