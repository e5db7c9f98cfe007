"""Every command of the tutorials, as a reader would type it."""

import os
import re
import subprocess
import sys

import pytest

import trainprobe
from tests.launch.jobs import free_port
from tests.runs import ROOT, cli


def type_commands(name, tmp_path):
    """Returns what they print."""
    page = (ROOT / f"docs/tutorial-{name}.md").read_text()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    programs = os.environ.get("TUTORIAL_PROGRAMS", os.path.dirname(sys.executable))
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    said = ""
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", page)).splitlines():
        typed = line.replace(" launch ", f" launch --master-port {free_port()} ")  # other tests launch too
        done = subprocess.run(["bash", "-c", typed], cwd=tmp_path, env=environment, capture_output=True, text=True)
        print(f"$ {line}\n{done.stdout}{done.stderr}")
        assert str(done.returncode) in (line.partition("# exits with")[2].split() or ["0"]), line
        assert not re.search(" stopped at step|USDT|has started its own profiler", done.stderr)
        said += done.stdout
    return said


def test_the_tutorial_on_following_finds_three_faults_with_one_rerun(tmp_path):
    said = type_commands("following", tmp_path)
    assert said.count("DIVERGED") == said.count("MATCH") == 1
    findings = trainprobe.compare(tmp_path / "runs/gpu", tmp_path / "runs/npu").findings
    errors = {finding.code: len(finding.evidence["modules"]) for finding in findings if finding.severity == "error"}
    assert errors == {"gradient-term-differs": 6, "argument-differs": 3, "code-differs": 3}
    assert sum(finding.severity == "error" for finding in findings) == 3


@pytest.mark.parametrize("framework", ["pytorch", "mindspore"])
def test_a_tutorial(framework, tmp_path):
    said = type_commands(framework, tmp_path)
    assert "is called with different arguments" in said and "HEALTHY" in said and "MATCH" in said
    assert "page/graph.js" in (tmp_path / "report.html").read_text()


def test_bash_completes_commands_options_and_paths(tmp_path):
    (tmp_path / "runs").mkdir()
    script = cli("completion", "bash")[1]
    function = re.search(r"complete .*-F (\w+)", script)[1]

    def offers(*words):
        asking = f'COMP_WORDS=(trainprobe "$@"); COMP_CWORD=$#; {function}; echo "${{COMPREPLY[@]}}"'
        done = subprocess.run(["bash", "-c", f"{script}\n{asking}", "-", *words], cwd=tmp_path, capture_output=True)
        return done.stdout.decode().split()

    assert offers("prec") == ["precheck"]
    assert offers("record", "--det") == ["--deterministic"]
    assert offers("migrate", "--to", "a") == ["any"]
    assert offers("compare", "ru") == ["runs"]
