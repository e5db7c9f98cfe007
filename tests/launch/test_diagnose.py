"""Logs of jobs that trainprobe did not start, and bad input."""

import gzip
import json
import random
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.jobs import FAULTY, FAULTY_MINDSPORE, diagnose, marked_line
from tests.launch.known_errors import CASES, WATCHDOG, npu_error, plog, raised
from tests.runs import ROOT, cli
from trainprobe.analysis.diagnose.logs import lines, scan
from trainprobe.analysis.diagnose.rules.general import RULES

slow = pytest.mark.acceptance
STEPS = "".join(f"step {step} | loss 2.{step} | word error rate 0.3\n" for step in range(40))
PEER_DIED = raised("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4000")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def of_rank(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def brief(finding):
    return finding["code"], finding["rank"]


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("exception", "exception"),
        ("sigkill", "killed"),
        pytest.param("exception-then-abort", "exception", marks=slow),
        pytest.param("segfault", "native-crash", marks=slow),
        pytest.param("host-memory", "host-out-of-memory", marks=slow),
        pytest.param("sleeps", "hang", marks=slow),
        pytest.param("none", None, marks=slow),
    ],
)
@pytest.mark.sampled(2)
def test_a_plain_torchrun_job(cluster, fault, code):
    """With --tee, it writes a log for each rank, and a console log of them all."""
    words = ("torchrun", "--nproc-per-node=3", f"--master-port={cluster.port}", "--log-dir=logs", "--tee=3")
    job = cluster.run("sh", "-c", 'exec "$@" > console.out 2>&1', "sh", *words, FAULTY, fault, 1, TIMEOUT=8)
    job.process.wait(120)
    for place in (cluster.folder, cluster.folder / "console.out"):
        assert list(map(brief, diagnose(place, 1 if code else 0))) == ([(code, 1)] if code else [])
    if code == "exception":
        first = diagnose(cluster.logs)[0]
        assert (*brief(first), first["line"]) == (code, 1, marked_line(FAULTY, fault))
    elif fault == "sigkill":  # only torchrun's own lines tell of the signal
        assert brief(diagnose(cluster.logs)[0]) in [("vanished", 1), ("peer-died", 0), ("peer-died", 2)]


@slow
@pytest.mark.parametrize("fault", ["exception", "graph-build", "sigkill", "none"])
def test_a_plain_msrun_job(cluster, fault):
    options = ("--worker_num=2", "--local_worker_num=2", "--join=True", f"--master_port={cluster.port}")
    words = ("msrun", *options, "--log_dir=logs", FAULTY_MINDSPORE, fault, 1)
    cluster.run("sh", "-c", 'exec "$@" > msrun.out 2>&1', "sh", *words, MS_NODE_TIMEOUT=10).process.wait(400)
    findings = diagnose(cluster.folder if fault == "sigkill" else cluster.logs, 0 if fault == "none" else 1)
    expected = (
        [] if fault == "none" else [(fault.replace("sigkill", "killed"), 1, marked_line(FAULTY_MINDSPORE, fault))]
    )
    assert [(*brief(finding), finding["line"]) for finding in findings] == expected


@pytest.mark.parametrize(("code", "log", "report"), CASES, ids=[case[0] for case in CASES])
def test_known_errors_with_other_ranks_dying_of_them(tmp_path, code, log, report):
    chatter = "[INFO] DEVICE(311,ffff,python):2026-03-01-10:00:01.000.000 [a.cc:1] Release] done\n" * 2000
    write(tmp_path, {"worker_0.log": STEPS + PEER_DIED, "worker_1.log": f"{STEPS}{log}\n{chatter}"})
    write(tmp_path, {"worker_2.log": STEPS + PEER_DIED})
    first = diagnose(tmp_path)[0]
    assert brief(first) == (code, 1) and first["advice"]
    shown = (tmp_path / "worker_1.log").read_text().splitlines()[first["evidence"]["log_line"] - 1]
    assert shown in log


def test_every_needle_leads_to_a_rule():
    assert len({rule.code for rule in RULES}) == len(RULES)
    for rule in (rule for rule in RULES if not rule.requires):
        for needle in rule.needles:
            assert scan.rule_for(f"RuntimeError: {needle}") is not None, needle


def test_the_rank_that_did_not_time_out_is_the_one_that_never_came(tmp_path):
    log = STEPS + "".join(f"[rank{rank}]:{WATCHDOG.format(rank=rank)}\n" for rank in (3, 0, 1))
    assert brief(diagnose(write(tmp_path, {"slurm-7.out": log}))[0]) == ("hang", 2)
    idle = "[rank5]:[E301 a.cpp:1] Received a dump signal. Last enqueued NCCL work: 8, last completed NCCL work: 8.\n"
    assert brief(diagnose(write(tmp_path, {"slurm-7.out": log + idle}))[0]) == ("hang", 5)


def test_hccl_names_the_ranks_that_never_joined(tmp_path):
    text = plog("HCCL", "topo exchange server get socket timeout!\n") + plog(
        "HCCL", '["Failed to connect agent[2,6,]"]'
    )
    assert diagnose(write(tmp_path, {"plog-311_2026.log": text}))[0]["evidence"]["ranks"] == "2,6"


def test_plog_explains_a_vague_error_but_does_not_overrule_a_clear_one(tmp_path):
    fault = {"rank_1/debug/plog/plog-311_2026.log": plog("RUNTIME", "Aicore kernel execute failed")}
    first = diagnose(write(tmp_path, {**fault, "worker_1.log": npu_error(507011, "")}))[0]
    assert (*brief(first), first["line"]) == ("npu-kernel-fault", 1, 12)
    assert brief(diagnose(write(tmp_path, {"worker_1.log": raised("KeyError: 3")}))[0]) == ("exception", 1)
    assert diagnose(write(tmp_path, {"worker_1.log": STEPS}), code=0) == []


def test_a_failed_clean_up_is_not_the_cause(tmp_path):
    after = "\n\nDuring handling of the above exception, another exception occurred:\n\n" + raised("NameError: x")
    write(tmp_path, {"worker_0.log": PEER_DIED + after, "worker_1.log": raised("KeyError: 3") + after})
    (first,) = diagnose(tmp_path)
    assert first["rank"] == 1 and "KeyError: 3" in first["message"] and first["evidence"]["died_of_it"] == "0"


def test_an_exception_is_the_cause_even_if_its_clean_up_times_out(tmp_path):
    timeout = raised("RuntimeError: [gloo] Timed out waiting 6000ms for recv operation to complete")
    chained = raised("KeyError: 3") + "\n\nDuring handling of the above exception, another exception occurred:\n\n"
    write(tmp_path, {"worker_0.log": timeout, "worker_1.log": chained + timeout})
    assert diagnose(tmp_path)[0]["message"] == "rank 1 raised KeyError: 3"


def ended_with(number):
    return f"E0301 10:00:01.000000 9 api.py:1002] failed (exitcode: -{number}) local_rank: 1 (pid: 311) of binary: py\n"


@pytest.mark.parametrize("tee", ["", "[default1]:", "[rank1]:"])
@pytest.mark.parametrize(
    ("number", "last_words"),
    [
        (6, "terminate called without an active exception"),
        (6, "terminate called after throwing an instance of 'c10::Error'\n  what():  driver shutting down"),
        (6, "free(): invalid pointer"),
        (
            11,
            "Fatal Python error: Segmentation fault\n\nThread 0x00007f (most recent call first):\n  <no Python frame>",
        ),
        (7, ""),
        (9, ""),
    ],
)
@pytest.mark.parametrize("late_output", ["", STEPS], ids=["in-order", "stdout-copied-late"])
def test_a_signal_during_the_exit_does_not_hide_the_uncaught_exception(tmp_path, tee, number, last_words, late_output):
    lines = (of_rank(1, raised("KeyError: 3")) + late_output + last_words).splitlines()
    log = STEPS + "".join(f"{tee}{line}\n" for line in lines) + of_rank(0, PEER_DIED) + ended_with(number)
    (first,) = diagnose(write(tmp_path, {"console.out": log}))
    assert (first["message"], first["line"]) == ("rank 1 raised KeyError: 3", 12)


@pytest.mark.parametrize("tee", ["[default1]:", "[rank1]:"])
def test_a_crash_after_an_exception_that_may_have_been_caught_names_both(tmp_path, tee):
    log = "".join(f"{tee}{line}\n" for line in raised("ImportError: x").splitlines()) + ended_with(11)
    (first,) = diagnose(write(tmp_path, {"console.out": log}))
    assert first["message"] == "rank 1 crashed with SIGSEGV (it had logged ImportError: x)"


def test_a_logged_exception_is_a_failure_only_if_the_job_shows_one(tmp_path):
    write(tmp_path, {"worker_1.log": "ERROR:root:no tracker\n" + raised("ImportError: x")})
    assert [finding["severity"] for finding in diagnose(tmp_path, code=0)] == ["warning"]
    assert brief(diagnose(write(tmp_path, {"worker_0.log": PEER_DIED}))[0]) == ("exception", 1)


@pytest.mark.parametrize("day", ["1101", "0101", "101"])
def test_a_warnings_traceback_is_harmless_in_any_month(tmp_path, day):
    warning = f"[W{day} 03:16:21.804 init.cpp:9] could not load the extension"
    traceback = ["Traceback (most recent call last):", '  File "a.py", line 1, in <module>', "ImportError: x"]
    (tmp_path / "worker_0.log").write_text("\n".join([warning, *traceback, ""]))
    assert cli("diagnose", tmp_path)[1].startswith("INCONCLUSIVE  no log shows a known error")


def test_only_the_last_attempt_counts_and_local_ranks_become_global(tmp_path):
    files = {"a/attempt_9/0/stderr.log": raised("KeyError: 3"), "a/attempt_10/0/stderr.log": ""}
    files |= {"a/attempt_10/1/stderr.log": of_rank(9, raised("OSError: [Errno 28] No space left on device"))}
    files |= {"b/attempt_10/0/stderr.log": of_rank(0, PEER_DIED)}
    assert list(map(brief, diagnose(write(tmp_path, files)))) == [("disk-full", 9)]


@pytest.mark.parametrize(
    "harmless",
    [
        raised("torch.OutOfMemoryError: CUDA out of memory.") + "\nhalving the batch\n" + STEPS,
        raised("ImportError: no apex") + "\n" + STEPS,
        STEPS + "Exception ignored in: <function Loader.__del__ at 0x7f>\n" + raised("AttributeError: x"),
        STEPS + "[W301 socket.cpp:9] [c10d] The server socket has failed to bind to [::]:1 (Address already in use).",
        STEPS + "[WARNING] DISTRIBUTED(1,7f,python):2026-03-01 [a.cc:3] Topology build timed out., retry(1/1200).",
        STEPS + "n4:1:1 [0] NCCL INFO NET/IB : No device found. NET/Socket : no interface found",
        STEPS + "train.py:3: UserWarning: this may cause CUDA out of memory",
        STEPS + raised("KeyboardInterrupt"),
    ],
    ids=range(8),
)
def test_healthy_logs_give_no_finding(tmp_path, harmless):
    assert diagnose(write(tmp_path, {"worker_0.log": harmless, "console.txt": harmless}), code=0) == []


FAILED = STEPS + of_rank(0, PEER_DIED) + of_rank(1, raised("ValueError: größe"))


@pytest.mark.parametrize(
    "saved",
    [
        FAILED.replace("\n", "\r\n").encode("utf-8-sig"),
        FAILED.replace("\n", "\r").encode(),
        FAILED.replace("\n", "\n\n").encode("utf-16"),
        gzip.compress(FAILED.encode()),
        gzip.compress(FAILED.encode())[:-8],
        b"\0" * 5000 + FAILED.replace("step 1 ", "step 1\0").encode(),
        FAILED.replace("ValueError", "\x1b[31mValueError\x1b[0m").encode(),
        "".join(f" 3: {line}\n" for line in FAILED.splitlines()).encode(),
        "".join(f"node-4: {line}\n" for line in FAILED.splitlines()).encode(),
        FAILED.replace("[rank1]: Traceback", " 50%|##| 5/10 [00:01<00:01][rank1]: Traceback").encode(),
    ],
    ids=["crlf", "cr", "utf-16", "gzip", "cut-gzip", "truncated", "colours", "srun", "pdsh", "progress-bar"],
)
def test_logs_as_they_are_really_saved(tmp_path, saved):
    first = diagnose(write(tmp_path, {"JOB.LOG": saved}))[0]
    assert (first["message"], first["file"], first["line"]) == ("rank 1 raised ValueError: größe", "/job/train.py", 12)


@given(seed=st.integers(0, 10**6), block=st.integers(50, 9000), padding=st.integers(0, 1500))
def test_interleaving_and_block_boundaries_change_nothing(tmp_path_factory, seed, block, padding):
    ranks = [of_rank(rank, raised("KeyError: 3") if rank == seed % 4 else PEER_DIED) for rank in range(4)]
    queues, mixed, rng = [text.splitlines(True) for text in ranks], [], random.Random(seed)
    while queues := [queue for queue in queues if queue]:
        mixed.append(rng.choice(queues).pop(0))
    filler = "[INFO] A(1,2,python): " + "x" * 80 + "\n"
    log = write(tmp_path_factory.mktemp("mixed"), {"a.log": filler * 700 + "".join(mixed) + filler * padding})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block)
        (first,) = diagnose(log)
    assert (first["rank"], first["line"]) == (seed % 4, 12)
    assert "Traceback" in mixed[first["evidence"]["log_line"] - 701]


PIECES = [needle for rule in RULES for needle in rule.needles] + [scan.TRACEBACK, *scan.MARKS]
GLUE = [
    "\n",
    "\r",
    " ",
    "9" * 30,
    "-9",
    "[rank1]: ",
    '  File "a", line 1, in b\n',
    "KeyError: ",
    "\x1b[",
    "\udcff",
    ")",
]


@given(st.lists(st.sampled_from(PIECES) | st.sampled_from(GLUE) | st.text(max_size=5), max_size=40))
def test_any_text_gets_a_verdict(tmp_path_factory, pieces):
    text = ("log " * 5000 + "".join(pieces).replace("\0", "")).encode(errors="surrogatepass")
    code, out, _ = cli(
        "diagnose", write(tmp_path_factory.mktemp("any"), {"worker_0.log": text, "a.out": text}), "--json"
    )
    assert code == any(finding["severity"] == "error" for finding in json.loads(out)["findings"])


def test_log_text_stays_text(tmp_path):
    code, out, _ = cli("diagnose", write(tmp_path, {"a.log": raised("KeyError: [bold]\x1b]0;x\x07 hf_" + "a" * 34)}))
    assert code == 1 and "[bold]?]0;x? <redacted>" in out


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "does not exist"),
        ({"model.pt": "x", "empty.log": "", "binary.log": b"PK\3\4\0\0"}, "holds no log with text"),
        ({"a.log.gz": b"\x1f\x8b\x08 broken" * 9}, "cannot read"),
        ({"node_0.json": "{"}, "node_0.json is damaged"),
        ({"node_0.json": '{"version": 1, "node": "x"}'}, "node_0.json is damaged"),
        ({"node_0.json": '{"version": 2}'}, "upgrade trainprobe"),
    ],
)
def test_bad_input(tmp_path, files, message):
    code, out, err = cli("diagnose", write(tmp_path, files) if files else tmp_path / "none", "--json")
    assert (code, err.count("\n"), json.loads(out)["findings"][0]["code"]) == (2, 1, "bad-input") and message in err


def test_a_folder_of_format_version_1_still_opens(tmp_path):
    moved = shutil.copytree(ROOT / "tests/store/version1/launch", tmp_path / "moved")
    first = diagnose(moved)[0]
    assert (*brief(first), first["step"]) == ("collective-skipped", 1, 3)
    assert first["evidence"]["log"] == str(moved / "worker_1.log")
