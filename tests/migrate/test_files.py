"""Shell scripts, configs and notebooks, and files as people save them."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.migrate.sources import goal
from trainprobe.migrate.files import examine_file, kind_of
from trainprobe.migrate.text import decode


@pytest.fixture
def migrated(tmp_path):
    def run(name, content, to="npu"):
        path, data = tmp_path / name, content.encode() if isinstance(content, str) else content
        path.write_bytes(data)
        examined = examine_file(str(path), kind_of(str(path)), goal(to))
        run.listed = [(own.code, own.op, own.line) for own in examined.findings if not own.evidence.get("rewritable")]
        run.findings = examined.findings
        path.write_bytes(new := examined.rewritten or data)
        assert examine_file(str(path), kind_of(str(path)), goal(to)).rewritten is None
        return new.decode() if isinstance(content, str) else new

    return run


SCRIPT = """#!/bin/bash
# é: set CUDA_VISIBLE_DEVICES, or --device cuda
export CUDA_VISIBLE_DEVICES=0,1 NCCL_IB_DISABLE=1
echo "on $CUDA_VISIBLE_DEVICES with --backend nccl"
nvidia-smi
pip install "flash-attn>=2"
NCCL_SOCKET_IFNAME=eth0 torchrun train.py --device=cuda:0 --name cuda \\
    --distributed-backend "nccl"
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_launch_script_for_an_npu(migrated, newline):
    expected = SCRIPT.replace("export CUDA", "export ASCEND_RT").replace("$CUDA", "$ASCEND_RT")
    expected = expected.replace("NCCL_SOCKET", "HCCL_SOCKET").replace("=cuda", "=npu").replace('"nccl"', '"hccl"')
    assert migrated("run", SCRIPT.replace("\n", newline)) == expected.replace("\n", newline)
    assert migrated.listed == [
        ("cuda-variable", "NCCL_IB_DISABLE", 3),
        ("cuda-program", "nvidia-smi", 5),
        ("cuda-library", "flash_attn", 6),
    ]


def test_a_launch_script_for_any_device_sets_both_variables(migrated):
    expected = SCRIPT.replace("=0,1", "=0,1 ASCEND_RT_VISIBLE_DEVICES=0,1")
    assert migrated("run.sh", SCRIPT, "any") == expected.replace("=eth0", "=eth0 HCCL_SOCKET_IFNAME=eth0")
    assert {("cuda-device", "cuda", 7), ("nccl-backend", "nccl", 8)} <= set(migrated.listed)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.YAML", "# device: cuda\nname: cuda\ndevice: '{}:0'  # é\ndist_backend: {}\nnote: |\n  device: cuda\n"),
        ("a.json", '{{"name": "cuda",\t"train": {{"device": "{}", "backend": "{}"}}}}'),
        ("a.toml", 'name = "cuda"\r\ndevice = "{}"\r\nbackend = "{}" # nccl\r\nnote = """\r\ndevice = "cuda"\r\n"""'),
    ],
)
def test_a_config(migrated, name, text):
    assert migrated(name, text.format("cuda", "nccl")) == text.format("npu", "hccl")


def test_a_config_that_does_not_parse_is_listed_and_kept(migrated):
    text = '// why: `this`\n{"device": "CUDA", "backend": "nccl"}'
    assert migrated("a.json", text) == text
    assert migrated.listed == [("cuda-device", "CUDA", 2), ("nccl-backend", "nccl", 2)]


def test_requirements_and_kernels_are_listed(migrated):
    migrated("requirements-dev.txt", "numpy\n# apex\nFlash-Attn==2.5\ncupy-cuda12x\n")
    assert migrated.listed == [("cuda-library", "flash_attn", 3), ("cuda-library", "cupy", 4)]
    migrated("add.cu", "__global__ void add() {}")
    assert migrated.listed == [("cuda-extension", None, 1)]


def notebook(*cells, **layout):
    output = {"output_type": "display_data", "data": {"application/json": {"source": ["x.cuda()"]}}}
    listed = [{"cell_type": kind, "outputs": [output], "source": code.splitlines(True)} for kind, code in cells]
    return json.dumps({"cells": listed, "metadata": {}, "nbformat": 4}, **layout)


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {}, {"separators": (",", ":")}])
def test_a_notebook_keeps_its_layout_and_its_names_span_cells(migrated, layout):
    def cells(imports, variable, module):
        return (
            ("markdown", "Call x.cuda() é"),
            ("code", f"%env {variable}=0\nimport torch as th{imports}"),
            ("code", "oops("),
            ("code", f"%%time\nif 1:\n    !ls\nth.{module}.synchronize()  # é"),
        )

    old, new = (
        cells("", "CUDA_VISIBLE_DEVICES", "cuda"),
        cells("\nimport torch_npu", "ASCEND_RT_VISIBLE_DEVICES", "npu"),
    )
    assert migrated("a.ipynb", notebook(*old, **layout)) == notebook(*new, **layout)
    assert [(own.code, own.evidence["cell"], own.line) for own in migrated.findings] == [
        ("cuda-variable", 2, 1),
        ("unreadable", 3, 1),
        ("cuda-api", 4, 4),
    ]
    neutral = ["".join(cell["source"]) for cell in json.loads(migrated("a.ipynb", notebook(*old), "any"))["cells"]]
    assert "=0\n%env ASCEND_RT_VISIBLE_DEVICES=0\n" in neutral[1] and "_accelerator =" in neutral[1]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding", "first"),
    [
        (codecs.BOM_UTF8, "utf-8", "# 训练"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "# 训练"),
        (b"", "gbk", "# coding: gbk 训练"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "# 训练"),
        (b"", "gbk", "# 训练"),
        (b"", "shift_jis", "# -*- coding: shift_jis -*- 表"),
        (b"", "latin-1", "# coding=latin-1 café"),
        (b"", "cp1252", "# café “x”"),
    ],
)
def test_the_encoding_and_the_line_ends_are_kept(migrated, mark, encoding, first, newline):
    def saved(*lines):
        return mark + newline.join([first, *lines]).encode(encoding)

    old = saved("import torch", "\f", f"s = '{first} '; x.cuda()")
    assert migrated("a.py", old) == saved("import torch", "import torch_npu", "\f", f"s = '{first} '; x.npu()")


@given(st.binary(max_size=60), st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_BE, b"#coding:rot13\n"]))
def test_any_bytes_are_written_back_as_they_were(data, start):
    text, encoding = decode(start + data)
    assert encoding.encode(text) == start + data


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.py", "x.cuda()\nprint 'old'\n"),
        ("a.py", "x.cuda()\0"),
        ("a.py", "f'{x.cuda()}'" + "(" * 5000 + ")" * 5000),
        ("a.py", "x.cuda()" + " + 1" * 50_000),
        ("a.py", "x.cuda()\n" * 1_000_000),
        ("a.ipynb", "[" * 100_000),
        ("a.ipynb", '{"cells": [3]}'),
        ("a.yaml", "cuda: " + "[" * 100_000),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_cannot_be_read_is_a_finding(migrated, name, content):
    assert migrated(name, content) == content
    assert [code for code, *_ in migrated.listed] == ["unreadable"]
