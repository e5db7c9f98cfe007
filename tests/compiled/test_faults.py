"""A fault in compiled code is placed at its module and line, whether it is the user's or the compiler's."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import trainprobe
from tests.compiled import jobs
from tests.compiled.jobs import Job, source_of, swapping
from tests.runs import ROOT, codes, place
from trainprobe.replay.compiled_reproducer import write_compiled_reproducer
from trainprobe.store.folder import open_folder
from trainprobe.store.steps.step import Step


def _set(path, value, name="fault"):
    return {"settings": ((path, name, value),)}


# What is compiled, the fault, and its phase, module and line.
FAULTS = {
    "mask": ("model", _set("layers.1.attention", "mask"), "forward", "layers.1.attention", "is_causal"),
    "epsilon": ("layers", _set("layers.1.norm2", 1e-3, "eps"), "forward", "layers.1.norm2", "self.eps"),
    "residual": ("layers", _set("layers.0", "residual"), "forward", "layers.0", "alpha"),
    "cast": ("model", _set("layers.0.mlp", "cast"), "forward", "layers.0.mlp", "bfloat16"),
    "detach": ("function", _set("layers.1.norm1", "detach"), "backward", "layers.1.norm1", "rsqrt"),
    "backward": ("model", _set("layers.0.mlp", "backward"), "backward", "layers.0.mlp", "Gate.apply"),
    "smoothing": ("loss", {"smoothing": 0.1}, "forward", "", "label_smoothing"),
    "decomposition": ("model", {"compiler": jobs.wrong_decomposition}, "forward", "layers.0.mlp.act", "self.act"),
    "lowering": ("layers", {"compiler": jobs.wrong_lowering}, "forward", "layers.0.norm1", "rsqrt"),
    "pass": ("model", {"compiler": jobs.wrong_pass}, "forward", "", "tanh"),
    "gradient": ("model", {"compiler": jobs.wrong_backward_decomposition}, "backward", "", "tanh"),
}


def _assert_placed(comparison, phase, module, text):
    assert place(comparison, "phase", "step", "module") == (phase, 0, module), comparison.findings[0]
    assert text in source_of(comparison)


@pytest.mark.acceptance
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_code_that_inductor_compiled_is_placed(name, record):
    compiles, fault, *where = FAULTS[name]
    job = Job(compiles, "inductor")
    faulty = record(job.but(**fault))
    for bench in (record(Job()), record(job)):
        comparison = trainprobe.compare(bench, faulty)
        _assert_placed(comparison, *where)
        assert (codes(comparison)[0] == "miscompiled") == ("compiler" in fault)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", [name for name, (_, fault, *_) in FAULTS.items() if "compiler" not in fault])
def test_a_fault_of_the_users_is_placed(name, record):
    compiles, fault, *where = FAULTS[name]
    _assert_placed(trainprobe.compare(record(Job()), record(Job(compiles, **fault))), *where)


@pytest.mark.parametrize(
    "which, job",
    [
        (1, Job("model")),
        *(
            pytest.param(which, job, marks=pytest.mark.acceptance)
            for which, job in (
                (0, Job("model")),
                (1, Job("function", precision="bfloat16")),
                (1, Job("step", precision="autocast")),
                (1, Job("model", settings=(("", "reentrant", False),))),
                (0, Job("model", settings=(("layers.0.mlp", "breaks", True),))),
            )
        ),
    ],
)
def test_a_miscompilation_is_placed_where_the_job_had_it(which, job, record):
    """This back end spoils one SiLU of any graph, so the other layer's fails too when it is compiled alone."""
    job = job.but(backend=swapping(F.silu, F.gelu, -which), lengths=(8,))
    eager, faulty = record(job.but(compiles="")), record(job)
    assert record.result == job()
    for runs in ((eager, faulty), (faulty, eager), (faulty, faulty)):
        comparison = trainprobe.compare(*runs)
        _assert_placed(comparison, "forward", f"layers.{which}.mlp.act", "self.act")
        assert (comparison.origin["op"], codes(comparison, "error")) == ("torch.nn.functional.silu", ["miscompiled"])


@pytest.mark.acceptance
@pytest.mark.parametrize("later, words", [(lambda module, _: module, "cache"), (None, "could not be compiled")])
def test_a_miscompilation_that_does_not_come_again_is_still_a_fault(later, words, record):
    backends = iter([swapping(F.silu, F.gelu)])

    def once(module, inputs):
        return next(backends, later)(module, inputs)

    comparison = trainprobe.compare(record(Job()), record(Job("layers", once)))
    assert place(comparison, "module", "op") == ("layers.0", "torch.compile")
    assert words in comparison.findings[0].message


@pytest.mark.acceptance
def test_a_miscompilation_for_open_sizes_only_is_narrowed(record):
    def backend(module, inputs):
        is_open = any(isinstance(value, torch.SymInt) for value in inputs)
        return swapping(torch.tanh, torch.sin)(module, inputs) if is_open else module

    job = Job(lengths=(8, 6))
    comparison = trainprobe.compare(record(job), record(job.but(compiles="model", backend=backend)))
    assert place(comparison, "step", "op") == (1, "torch.tanh")


@pytest.mark.acceptance
@pytest.mark.parametrize("name, tensors", [("decomposition", False), ("pass", True), ("gradient", False)])
def test_the_reproducer_fails_only_with_the_faulty_compiler(name, tensors, record, tmp_path):
    compiles, fault, *_ = FAULTS[name]
    job = Job(compiles, "inductor", lengths=(8,), **fault)
    comparison = trainprobe.compare(record(Job(lengths=(8,))), record(job, tensors=tensors))
    origin, report = comparison.first_origin, tmp_path / "report"
    assert write_compiled_reproducer(open_folder(report), Step(comparison.runs[1].workers[0].steps[0]), origin.call)
    assert len(json.loads((report / "reproduce.json").read_text())["ops"]) == (2 if name == "pass" else 1)
    assert ((report / "reproduce.safetensors").stat().st_size > 100) == tensors
    plant = tmp_path / "plant.py"
    lines = f"import sys; sys.path.append({str(ROOT)!r})", "from tests.compiled import jobs"
    plant.write_text("\n".join([*lines, f"sys.planted = jobs.{job.compiler.__name__}(); sys.planted.__enter__()"]))
    for words, code in ((["--load", plant], 1), ([], 0)):
        done = subprocess.run([sys.executable, report / "reproduce.py", *words], capture_output=True, text=True)
        assert done.returncode == code and "the fault" in done.stdout, done.stdout + done.stderr
