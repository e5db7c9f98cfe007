"""No difference passes because it was never read."""

import json
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.configcheck.packs import check, messages, write_pack
from tests.runs import cli
from trainprobe.analysis.config.compare_configs import compare_configs
from trainprobe.analysis.config.items.values import meaning
from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.documents import document_settings
from trainprobe.formats.settings.files import command_line_settings, read_files
from trainprobe.store.config import Config
from trainprobe.store.folder import Folder

HYDRA_MAIN = "import hydra\n@hydra.main(version_base=None, config_path='../conf', config_name='main')\ndef f(c): ...\n"
RAY = """ray job submit --runtime-env-json='{"env_vars": {"NCCL_ALGO": "%"}}' -- python -m t --n 1"""
# The first file is given to -d. A % stands for the value that differs.
POD = "spec:\n  containers:\n  - "
DIFFERENCES = {
    "added hydra group": (
        "opt.lr",
        {
            "t.sh": "python src/t.py +exp=x",
            "src/t.py": HYDRA_MAIN,
            "conf/main.yaml": "defaults:\n- opt: adam",
            "conf/exp/x.yaml": "# @package _global_\ndefaults:\n- override /opt: sgd",
            "conf/opt/adam.yaml": "lr: 1",
            "conf/opt/sgd.yaml": "lr: %",
        },
    ),
    "job array": ("lr", {"t.sh": "#SBATCH -a 0-1\nL=(1 %)\npython t.py --lr ${L[$SLURM_ARRAY_TASK_ID]}"}),
    "container's script": ("lr", {"j.yaml": POD + "command: [sh, -c, sh t.sh]", "t.sh": "python t.py --lr %"}),
    "container's variable": ("LR", {"j.yaml": POD + "args: [--lr=$(LR)]\n    env: [{name: LR, value: %}]"}),
    "file of variables": ("NCCL_ALGO", {"t.sh": "docker run --env-file e i python t.py --n 1", "e": "NCCL_ALGO=%"}),
    "table of data sets": ("a.url", {"c.yaml": "dataset: a", "data/dataset_info.json": '{"a": {"url": "b/c%"}}'}),
    "renamed config": ("lr", {"t.sh": "python t.py --config c%.yaml", "c%.yaml": "lr: %"}),
    "json in yaml": ("clip", {"c.yaml": "deepspeed: ds/z.json", "ds/z.json": '{"clip": %}'}),
    "toml": ("opt.lr", {"t.sh": "torchrun -m p.train --job.config_file c.toml", "c.toml": "[opt]\nlr = %"}),
    "ini": ("opt.lr", {"t.sh": "python t.py --conf a.ini", "a.ini": "[opt]\nlr = % ; why"}),
    "two files": ("lr", {"t.sh": "python t.py --configs a.yml,b.yml", "a.yml": "n: 1", "b.yml": "lr: %"}),
    "a name with a space": ("lr", {"t.sh": "python t.py --config 'my run.yml'", "my run.yml": "lr: %"}),
    "no extension": ("lr", {"t.sh": "tune run full --config big", "big.yaml": "lr: %"}),
    "argument file": ("lr", {"t.sh": "python t.py @args.txt", "args.txt": "--lr\n%\n"}),
    "any json": ("lr", {"t.sh": "python t.py -c train.json", "train.json": '{"lr": %}'}),
    "named by a variable": ("lr", {"t.sh": "export JOB=c.yaml; python t.py --n 1", "c.yaml": "lr: %"}),
    "module": ("lr", {"t.sh": "python t.py --config c.big", "c/big.py": "lr = %"}),
    "host file": ("slots", {"t.sh": "deepspeed --hostfile h t.py --n 1", "h": "a slots=%"}),
    "exported by sbatch": ("NCCL_ALGO", {"t.sh": "#SBATCH --export=ALL,NCCL_ALGO=%\npython t.py --n 1"}),
    "second command": ("lr", {"t.sh": "torchrun t.py --a 1\npython u.py c.yaml", "c.yaml": "lr: %"}),
    "after cd": ("lr", {"t.sh": "cd a; python t.py c.yaml; cd ..", "a/c.yaml": "lr: %", "c.yaml": "lr: 0"}),
    "inherited": ("lr", {"a/c.yaml": "_base_: ../b.yaml\nn: 1", "b.yaml": "lr: %\n_base_: a/c.yaml"}),
    "included": ("lr", {"c.yaml": "opt: !include o.yaml", "o.yaml": "lr: %"}),
    "tag": ("_tag_", {"c.yaml": "opt: !new:optim.Kind% {lr: 1}"}),
    "first document": ("lr", {"c.yaml": "lr: %\n---\nlr: 0"}),
    "python": ("optim.lr", {"t.sh": "python t.py cfg/a.py", "cfg/a.py": "optim = dict(lr=%)"}),
    "python base": ("lr", {"a.py": "_base_ = ['b.py']\nn = 1", "b.py": "lr = 2 * %"}),
    "python import": ("lr", {"configs/a.py": "from .b import *", "configs/b.py": "class C:\n  lr: int = %"}),
    "python function": ("c.lr", {"a.py": "def get():\n  c = C()\n  if x: c['lr'] = -%\n  return c"}),
    "xtuner": ("lr", {"t.sh": "xtuner train a.py", "a.py": "lr = %"}),
    "hydra group": ("opt.lr", {"c/main.yaml": "defaults:\n- opt: adam\n- _self_", "c/opt/adam.yaml": "lr: %"}),
    "hydra option": ("lr", {"t.sh": "python t.py --config-path=c --config-name=big n=1", "c/big.yaml": "lr: %"}),
    "hydra decorator": (
        "opt.lr",
        {
            "t.sh": "python src/t.py opt=sgd",
            "src/t.py": HYDRA_MAIN,
            "conf/main.yaml": "defaults:\n- opt: adam",
            "conf/opt/sgd.yaml": "lr: %",
        },
    ),
    "read": ("lr", {"t.sh": "read -r -d '' A <<EOF\np.t \\\n --lr %\nEOF\ndeepspeed --module $A"}),
    "tee": ("lr", {"t.sh": "tee c.yaml <<EOF\nlr: %\nEOF\npython t.py c.yaml"}),
    "sbatch": ("nodes", {"t.sbatch": "#SBATCH -N % # all\nsrun -N1 python t.py --n 1"}),
    "gres": ("gpus-per-node", {"t.sub": "#SBATCH --gres=gpu:a100:%\nsrun python t.py --n 1"}),
    "pbs": ("nodes", {"t.pbs": "#PBS -l select=%:ngpus=8\npython t.py --n 1"}),
    "submitted": ("nodes", {"t.sh": "sbatch j.slurm", "j.slurm": "#SBATCH --nodes=%\npython t.py --n 1"}),
    "srun": ("ntasks", {"t.sh": "srun --ntasks % bash -c 'python t.py --n 1'"}),
    "mpirun": ("ntasks", {"t.sh": "mpirun -np % python t.py --n 1"}),
    "exported by srun": ("NCCL_ALGO", {"t.sh": "srun --export=ALL,NCCL_ALGO=% python t.py --n 1"}),
    "ssh": ("lr", {"t.sh": "ssh a 'cd /x && torchrun a/t.py --lr %'"}),
    "own program": ("lr", {"t.sh": "python prepare.py --n 1\nmy-trainer --lr %"}),
    "ray": ("NCCL_ALGO", {"t.sh": RAY}),
    "ray file": (
        "NCCL_ALGO",
        {"t.sh": "ray job submit --runtime-env e.yaml -- python t.py --n 1", "e.yaml": "env_vars: {NCCL_ALGO: %}"},
    ),
    "hub model": ("model", {"t.sh": "python t.py --model_name_or_path Qwen/Qwen2.5-%B"}),
    "hub owner": ("model", {"t.sh": "python t.py --model_path org%/llama"}),
    "bare hub name": ("model", {"t.sh": "python t.py --model_name_or_path gpt%"}),
    "hub data": ("datasets", {"c.yaml": "datasets:\n- path: org/set%"}),
    "drop_path": ("drop_path", {"t.sh": "python t.py --drop_path 0.%"}),
    "blend in a word": ("data-path", {"t.sh": "python t.py --data-path '0.% /a/x 0.5 /a/y'"}),
}
HARMLESS = {
    "renamed config": {"t.sh": "python t.py --config c%.yaml", "c%.yaml": "lr: 1"},
    "other devices": {"t.sh": "deepspeed --include n%:0,% t.py --n 1 hydra.job.name=a%"},
    "pod": {"j.yaml": POD + "command: [python, t.py, --n=1, --output_dir, a%]\nmetadata: {name: a%}"},
    "local model": {"t.sh": "python t.py --model_name_or_path /disk%/llama"},
    "relative folder": {"t.sh": "python t.py --model_path disk%/llama", "disk%/llama/config.json": "{}"},
    "queue": {"t.sh": "#SBATCH -p q% --time=%:00 -N 2\nsrun --cpus-per-task % python t.py --nnodes $SLURM_NNODES"},
    "overridden base": {"c.yaml": "extends: b.yaml\nlr: 1", "b.yaml": "lr: %\nn: 1"},
    "group not chosen": {"c.yaml": "defaults:\n- o: a\n- optional x: y", "o/a.yaml": "n: 1", "o/b.yaml": "n: %"},
    "a test": {"t.sh": "python -m pytest test_a.py", "test_a.py": "n = %"},
    "a list of samples": {"t.sh": "python t.py --x d.json", "d.json": '[{"text": "%"}]'},
    "data": {"t.sh": "python t.py --train_file d.json --output out.yaml", "d.json": '{"text": "%"}'},
}
UNREAD = {
    "xargs": {"t.sh": "xargs -a f python t.py --n 1"},
    "missing": {"t.sh": "python t.py --deepspeed ds.json"},
    "named by an argument": {"t.sh": "python t.py --config_file $1"},
    "in an unknown folder": {"t.sh": "python t.py --n 1 --x $(cat where)/a.yaml"},
    "broken": {"c.yaml": "fsdp: f.toml", "f.toml": "a = "},
    "another format": {"t.sh": "python t.py --gin_file a.gin", "a.gin": "lr = 1"},
    "edited": {"t.sh": "sed -i s/1/%/ c.yaml; python t.py c.yaml", "c.yaml": "lr: 1"},
    "hydra group": {"c.yaml": "defaults:\n- opt: adam\nn: 1"},
    "edited by another path": {"t.sh": "sed -i s/1/%/ $PWD/c.yaml; python t.py c.yaml", "c.yaml": "lr: 1"},
    "no possible name": {"c.yaml": 'config: "~\\0.yaml"'},
    "endless number": {"c.yaml": "config: a.py", "a.py": "n = 0x" + "f" * 9000},
    "hydra config": {"t.sh": "python t.py --config-name big"},
    "no settings": {"t.sh": "export A=1\ntorchrun --nproc_per_node 8 t.py"},
    "inline program": {"t.sh": "python - <<EOF\ntrain(lr=%)\nEOF"},
    "inline call": {"t.sh": "python -c 'main(lr=%)'; python t.py --n 1"},
    "no launch": {"t.sh": "make train"},
    "script named like a logger": {"t.sh": "source wandb.sh; python t.py --n 1"},
    "too deep": {f"{n}.yaml": f"next: {n + 1}.yaml" for n in range(30)} | {"30.yaml": "lr: %"},
}


def write(folder, files, value=""):
    for name, text in files.items():
        (path := folder / name.replace("%", value)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("%", value) + "\n")


@pytest.fixture
def compared(tmp_path, monkeypatch):
    def collect(files, side, value):
        write(tmp_path / side, files, value)
        monkeypatch.chdir(tmp_path / side)
        read = read_files([next(iter(files))], Redactor({}))
        return {0: Config(variables=read.environment, passed_on=read.passed_on, stack={}, settings=read.settings)}

    return lambda files, other: compare_configs(collect(files, "a", "3"), collect(files, f"b{other}", other))


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_the_difference_is_named_and_equal_files_pass(kind, compared):
    name, files = DIFFERENCES[kind]
    differing = compared(files, "4")
    assert differing.verdict == "error" and name in differing.findings[0].message
    assert compared(files, "3").findings == []


@pytest.mark.parametrize("kind", HARMLESS)
def test_what_changes_no_result_passes(kind, compared):
    assert compared(HARMLESS[kind], "4").findings == []


@pytest.mark.parametrize("kind", UNREAD)
def test_what_was_not_read_is_inconclusive(kind, compared):
    comparison = compared(UNREAD[kind], "4")
    assert comparison.verdict == "inconclusive" and comparison.summary["hyperparameters"] == "warning"


@pytest.mark.parametrize(
    "files",
    [
        {"t.sh": "export LR=${LR:-%}; echo $LR; python t.py --n 1"},
        {"t.sh": "python t%.py --n 1"},
        {"t.sh": "python t.py --rank %"},
        {"t.sh": "python t.py --model_path $MODEL"},
    ],
)
def test_a_doubt_is_no_pass(files, compared):
    assert compared(files, "4").verdict == "warning"


def test_a_variable_that_a_config_reads_counts(tmp_path):
    write(tmp_path, {"c.yaml": "lr: ${oc.env:LR,1}", "c.py": "n = int(os.environ.get('N', 1))"})
    assert read_files([str(tmp_path / "c.yaml"), str(tmp_path / "c.py")], Redactor({})).passed_on == ["LR", "N"]


def test_the_command_says_what_it_did_not_read_and_a_given_file_settles_it(tmp_path, monkeypatch):
    write(tmp_path, {"t.sh": "python t.py --deepspeed $ROOT_OF_JOB/ds.json", "x/ds.json": '{"n": 1}'})
    monkeypatch.chdir(tmp_path)
    cli("config_check", "-d", "t.sh", "-o", "a.zip")
    code, result = check(tmp_path / "a.zip", tmp_path / "a.zip")
    assert (code, result["verdict"]) == (2, "inconclusive") and "ds.json was not read" in messages(result)
    assert cli("config_check", "-c", "a.zip", "a.zip")[1].startswith("INCONCLUSIVE")
    assert cli("config_check", "-c", "a.zip", "a.zip", "--exit-zero")[0] == 0
    cli("config_check", "-d", "t.sh", "x/ds.json", "-o", "a.zip")
    assert check(tmp_path / "a.zip", tmp_path / "a.zip")[0] == 0


def test_hydra_s_order_packages_and_overrides(tmp_path, monkeypatch):
    files = {
        "src/t.py": HYDRA_MAIN,
        "conf/main.yaml": "defaults:\n- _self_\n- opt: adam\n- net@actor: s\n- exp: null\nopt: {lr: 1, eps: 1}\nn: 1",
        "conf/opt/adam.yaml": "lr: 2",
        "conf/opt/sgd.yaml": "defaults: [base]\nlr: 3",
        "conf/opt/base.yaml": "lr: 4\nmomentum: 4",
        "conf/net/s.yaml": "width: 5",
        "conf/exp/x.yaml": "# @package _global_\ndefaults:\n- override /opt: sgd\nactor: {depth: 6}",
        "conf/more/y.yaml": "k: 7",
    }
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path)
    found = {s.name: s.value for s in command_line_settings(["src/t.py", "exp=x", "+more=y", "n=8"], Redactor({}))}
    expected = {"opt.lr": "3", "opt.eps": "1", "opt.momentum": "4", "actor.width": "5", "actor.depth": "6"}
    assert found.items() >= (expected | {"more.k": "7", "n": "8"}).items()


def test_the_program_is_not_taken_for_a_config(tmp_path):
    write(tmp_path, {"t.py": "lr = 1"})
    found = command_line_settings(["python3", str(tmp_path / "t.py"), "--n", "1"], Redactor({}))
    assert [(setting.name, setting.value) for setting in found] == [("program", "t.py"), ("n", "1")]


def test_a_python_config_is_never_run(tmp_path):
    found = document_settings(f"import os\nos.mkdir('{tmp_path}/made')\nlr = 1e-4\n", "a.py")
    assert (found[-1].name, found[-1].value, found[-1].line) == ("lr", 1e-4, 3) and not (tmp_path / "made").exists()


def test_defaults_that_multiply_are_cut_off(tmp_path):
    write(tmp_path, {f"{n}.yaml": f"defaults: ['{n + 1}@a', '{n + 1}@b']\nn: 1" for n in range(40)})
    assert any("past the limit" in s.unresolved for s in read_files([str(tmp_path / "0.yaml")], Redactor({})).settings)


KEYS = st.text("abc", min_size=1, max_size=3)
LEAVES = st.integers(-99, 99) | st.floats(-9, 9) | st.booleans() | st.text("xy /", min_size=1)
TREES = st.recursive(LEAVES | st.lists(LEAVES, max_size=2), lambda t: st.dictionaries(KEYS, t, min_size=1, max_size=2))


@given(st.dictionaries(KEYS, TREES, min_size=1, max_size=3))
def test_python_toml_and_yaml_of_one_tree_mean_the_same(tree):
    def toml(value):
        is_table = isinstance(value, dict)
        return "{" + ", ".join(f"{k} = {toml(v)}" for k, v in value.items()) + "}" if is_table else json.dumps(value)

    texts = {
        "a.yaml": yaml.safe_dump(tree),
        "a.py": "\n".join(f"{name} = {value!r}" for name, value in tree.items()),
        "a.toml": "\n".join(f"{name} = {toml(value)}" for name, value in tree.items()),
    }
    readings = [{s.name: meaning(s.value) for s in document_settings(text, name)} for name, text in texts.items()]
    assert readings[0] == readings[1] == readings[2]


def test_an_earlier_result_stays_whole_until_the_new_one_is_written(tmp_path, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "result").rglob("*") if path.is_file()}

    def write_until_full(folder, name, data, write=Folder.write):
        if b'"verdict"' in data:
            raise OSError(28, os.strerror(28))
        write(folder, name, data)

    old, new = write_pack(tmp_path / "a.zip"), write_pack(tmp_path / "b.zip", rank=1)
    check(old, old)
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", write_until_full)
        assert check(new, new)[0] == 2 and contents() == before
    check(new, new)
    assert {path.name for path in contents()} & {"rank0.json", "rank1.json"} == {"rank1.json"}


def test_a_result_json_of_the_user_s_own_is_not_replaced(tmp_path):
    write(tmp_path, {"result/result.json": "mine"})
    pack = write_pack(tmp_path / "a.zip")
    assert check(pack, pack)[0] == 2 and (tmp_path / "result/result.json").read_text() == "mine\n"
