"""Which differences are errors, which are warnings, and which are none."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.config.compare_configs import compare_configs
from trainprobe.analysis.config.items.values import meaning
from trainprobe.collect.config import environment
from trainprobe.common.redaction import Redactor
from trainprobe.formats.settings.arguments import argument_settings
from trainprobe.store.config import Config

ASCEND = {"ASCEND_HOME_PATH": "/usr/local/Ascend/cann"}


def compare(item, *fields):
    bench, cmp = (Config(**{"variables": {}, "packages": {}, "stack": {}, **side}) for side in fields)
    return compare_configs({0: bench}, {0: cmp}, [item])


@pytest.mark.parametrize(
    ("bench", "cmp", "status"),
    [
        ({"NCCL_DETERMINISTIC": "1"}, {"HCCL_DETERMINISTIC": "True", **ASCEND}, "pass"),
        ({"NCCL_DETERMINISTIC": "1"}, ASCEND, "error"),
        ({"CUDA_LAUNCH_BLOCKING": "1"}, {"ASCEND_LAUNCH_BLOCKING": "0", **ASCEND}, "error"),
        ({"NCCL_ALGO": "Ring"}, {"HCCL_ALGO": "level0:NA;level1:ring", **ASCEND}, "pass"),
        ({"NCCL_ALGO": "Ring"}, {"NCCL_ALGO": "Tree"}, "error"),
        ({}, {"HCCL_DETERMINISTIC": "false"}, "pass"),
        ({}, {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, "error"),
        ({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, ASCEND, "warning"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {"ASCEND_RT_VISIBLE_DEVICES": "4,5", **ASCEND}, "pass"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "0"}, "warning"),
        ({"WORLD_SIZE": "8"}, {"WORLD_SIZE": "16"}, "error"),
        ({"WORLD_SIZE": "8"}, {}, "warning"),
        ({"HCCL_BUFFSIZE": "200"}, {"HCCL_BUFFSIZE": "400"}, "warning"),
        ({"HCCL_DETERMINISTIC": "<unresolved>"}, {"HCCL_DETERMINISTIC": "<unresolved>"}, "warning"),
        (
            {
                "HOSTNAME": "a",
                "MASTER_PORT": "1",
                "NCCL_SOCKET_IFNAME": "eth0",
                "TORCH_HOME": "/a",
                "NCCL_DEBUG": "INFO",
            },
            {"HOSTNAME": "b", "MASTER_PORT": "2", "HCCL_IF_BASE_PORT": "3", "TORCH_HOME": "/b", "TERM": "xterm"},
            "pass",
        ),
    ],
)
def test_variables(bench, cmp, status):
    comparison = compare("env", {"variables": bench}, {"variables": cmp})
    assert comparison.summary == {"env": status}
    assert all(finding.advice for finding in comparison.findings)


def test_a_misspelt_variable_is_pointed_out():
    (finding,) = compare("env", {}, {"variables": {"HCCL_DETERMINISITIC": "true"}}).findings
    assert "misspelling of HCCL_DETERMINISTIC" in finding.advice


GPU = {"packages": {"torch": "2.6.0+cu124", "nvidia-cublas-cu12": "12.4"}, "stack": {"CUDA": "12.4", "NCCL": "2.21"}}


def npu(torch="2.6.0", cann="8.2.RC1", variables=ASCEND):
    return {
        "packages": {"torch": torch, "torch-npu": "2.6.0"},
        "stack": {"CANN": cann, "HCCL": "8"},
        "variables": variables,
    }


@pytest.mark.parametrize(
    ("bench", "cmp", "status", "message"),
    [
        (GPU, npu(), "pass", ""),
        (npu(), GPU, "pass", ""),
        (npu("2.5.1"), npu("2.5.1"), "error", "torch_npu 2.6.0 needs torch 2.6.0, and bench has 2.5.1"),
        (GPU, npu(cann="8.0.RC3"), "error", "released for CANN 8.2.RC1, and cmp has CANN 8.0.RC3"),
        (GPU, npu(cann="8.5.0"), "warning", "released for CANN 8.2.RC1"),
        (GPU, npu(cann="8.2.RC1.alpha003"), "pass", ""),
        ({"packages": {"transformers": "4.50"}}, {"packages": {"transformers": "4.51"}}, "error", "4.50 in bench"),
        ({"packages": {"tqdm": "4.1"}}, {"packages": {}}, "warning", "not installed in cmp"),
        ({"stack": {"cuDNN": "9.1"}}, {"stack": {"cuDNN": "8.9"}}, "error", "cuDNN"),
    ],
)
def test_packages(bench, cmp, status, message):
    comparison = compare("pip", bench, cmp)
    assert comparison.summary == {"pip": status} and message in "".join(f.message for f in comparison.findings)


def test_an_ascend_machine_needs_its_set_env():
    assert [finding.code for finding in compare("env", GPU, npu(variables={})).findings] == ["set-env-not-sourced"]
    assert compare("env", GPU, npu()).summary == {"env": "pass"}


@pytest.mark.parametrize(
    ("bench", "cmp", "status"),
    [
        ("--lr 1e-4 --micro-batch-size 2", "--micro_batch_size=2.0 --lr 0.0001", "pass"),
        ("--lr 1e-4", "--lr 1.0001e-4", "error"),
        ("--lr 1e-4", "optimizer.learning_rate=2e-4", "error"),
        ("--lr 1e-4", "optimizer.lr=1e-4", "pass"),
        ("actor.lr=1", "critic.lr=1", "warning"),
        ("--min-lr 1", "--max-lr 2", "warning"),
        ("--bf16", "--bf16 True", "pass"),
        ("--bf16", "--fp16", "error"),
        ("--n 1", "--n true", "error"),
        ("--betas 0.9 0.95", "betas=[0.9,0.950]", "pass"),
        ("--master-addr a --master-port 1 --save x --node-rank 0", "--master-addr b --master-port 2 --save y", "pass"),
        ("--data-path /a/wiki", "--data-path /b/wiki", "pass"),
        ("--data-path /a/wiki", "--data-path /a/books", "warning"),
        ("--data-path 0.3 /a/x 0.7 /a/y", "--data-path 0.5 /b/x 0.5 /b/y", "error"),
        ("--distributed-backend nccl --device cuda:0", "--distributed-backend hccl --device npu:0", "pass"),
        ("--device cuda:0", "--device cpu", "error"),
        ("--log-interval 1", "--log-interval 10", "warning"),
        ("rollout.log_prob_micro_batch_size=1", "rollout.log_prob_micro_batch_size=2", "error"),
        ("--moe-router-load-balancing-type none", "--moe-router-load-balancing-type aux_loss", "error"),
        ("--set a --set c", "--set b --set c", "warning"),
    ],
)
def test_hyperparameters(bench, cmp, status):
    sides = [{"settings": argument_settings(["t.py", *line.split()])} for line in (bench, cmp)]
    assert compare("hyperparameters", *sides).summary == {"hyperparameters": status}
    assert compare("hyperparameters", *sides[::-1]).summary == {"hyperparameters": status}


@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_are_equal_exactly_when_their_values_are(first, second):
    assert (meaning(first) == meaning(repr(second).upper())) == (first == second)


def test_the_device_stack_is_read_from_its_files(tmp_path, monkeypatch):
    toolkit = "usr/local/Ascend/ascend-toolkit/latest"
    files = {
        "usr/local/Ascend/driver/version.info": "Version=24.1.rc2\nascendhal_version=7.35\n",
        "usr/local/Ascend/firmware/version.info": "Version=7.3.0.1.231\nfirmware_version=1.0\n",
        f"{toolkit}/aarch64-linux/ascend_toolkit_install.info": "innerversion=V100\nversion=8.0.RC2\n",
        f"{toolkit}/opp/version.info": "Version=7.3.0.1\n",
        f"{toolkit}/hccl/version.info": "Version=7.3.0.2\n",
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 2024\n",
        "usr/local/cuda/version.json": '{"cuda": {"name": "CUDA SDK", "version": "12.4.1"}}',
        "usr/include/cudnn_version.h": "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 1\n#define CUDNN_PATCHLEVEL 0\n",
        "usr/include/nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 21\n#define NCCL_PATCH 5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(environment, "ROOT", str(tmp_path))
    monkeypatch.setattr(environment, "_packages", lambda path: {})
    stack = environment.describe_environment({}, Redactor({})).stack
    assert list(stack.items())[1:] == [
        ("Ascend driver", "24.1.rc2"),
        ("Ascend firmware", "7.3.0.1.231"),
        ("CANN", "8.0.RC2"),
        ("CANN operators", "7.3.0.1"),
        ("HCCL", "7.3.0.2"),
        ("NVIDIA driver", "550.54.15"),
        ("CUDA", "12.4.1"),
        ("cuDNN", "9.1.0"),
        ("NCCL", "2.21.5"),
    ]
    monkeypatch.setattr(environment, "_packages", lambda path: {"nvidia-nccl-cu12": "2.27.3"})
    assert environment.describe_environment({}, Redactor({})).stack["NCCL"] == "2.27.3"
