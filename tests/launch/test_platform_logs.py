"""Logs as platforms keep them: with something in front of each line, and with the scheduler's own last word."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.jobs import diagnose
from tests.launch.known_errors import raised
from tests.launch.test_diagnose import PEER_DIED, STEPS, brief, of_rank, write
from tests.runs import cli
from trainprobe.analysis.diagnose.logs.lines import split_prefix

CAUSE = raised("KeyError: 'label'")
FEW_STEPS = "step 1 loss 2.5\nstep 2 loss 2.4\n"


def stamp(n):
    return f"2026-03-01T10:{n // 60:02}:{n % 60:02}.{n * 7919 % 1000:03}Z"


# From a task's number, a line's number and its text. These tell no tasks apart.
TIMES = {
    "kubectl": lambda task, n, text: f"{stamp(n)} {text}",
    "containerd": lambda task, n, text: f"{stamp(n)[:-1]}+08:00 stderr F {text}",
    "docker": lambda task, n, text: json.dumps({"log": f"{text}\n", "stream": "stderr", "time": stamp(n)}),
    "collector": lambda task, n, text: json.dumps({"severity": "ERROR", "ts": n, "textPayload": text}),
    "ts": lambda task, n, text: f"Mar 01 10:00:{n % 60:02} {text}",
    "cloudwatch": lambda task, n, text: f"{1772359200000 + n}\t{text}",
    "padded": lambda task, n, text: f"[{stamp(n)}]   {text}",
    "airflow": lambda task, n, text: f"[{stamp(n)}] {{subprocess.py:93}} INFO - {text}",
    "logfmt": lambda task, n, text: f'time="{stamp(n)}" level=info msg={json.dumps(text)}',
    "klog": lambda task, n, text: f"I0301 10:00:{n % 60:02}.123456    77 run.go:12] {text}",
    "dmesg": lambda task, n, text: f"[{n * 7.31:10.4f}] {text}",
    "grep": lambda task, n, text: f"{n}:{text}",
}
TASKS = {
    "srun": lambda task, n, text: f"{task:2}: {text}",
    "srun-with-times": lambda task, n, text: f"{task}: [{stamp(n)}] {text}",
    "pods": lambda task, n, text: f"[pod/gpt-worker-{task}/main] {stamp(n)} {text}",
    "stern": lambda task, n, text: f"gpt-worker-{task} pytorch {stamp(n)} {text}",
    "compose": lambda task, n, text: f"trainer-{task}  | {text}",
    "openmpi": lambda task, n, text: f"[1,{task}]<stderr>:{text}",
    "sagemaker": lambda task, n, text: f"[1,mpirank:{task},algo-1]<stderr>:{text}",
    "mpich": lambda task, n, text: f"[{task}] {text}",
    "skypilot": lambda task, n, text: f"\x1b[36m(worker{task}, rank={task}, pid=40{task}, ip=10.0.0.9)\x1b[0m {text}",
    "unknown": lambda task, n, text: f"<{stamp(n)} job=77 task={task}> {text}",
}
PROCESSES = {
    "pdsh": lambda task, n, text: f"gpu{task + 11}.cluster: {text}",
    "pdsh-names": lambda task, n, text: f"{['ash', 'elm', 'oak', 'yew'][task]}: {text}",
    "ray": lambda task, n, text: f"\x1b[36m(RayTrainWorker pid={90 - task}, ip=10.0.0.9)\x1b[0m {text}",
    "journald": lambda task, n, text: f"Mar  1 10:00:{n % 60:02} gpu7 python[{500 + task}]: {text}",
}


def texts_of_job(culprit=2):
    return [FEW_STEPS + (CAUSE if task == culprit else PEER_DIED) for task in range(4)]


def interleaved(form, texts):
    rows = itertools.zip_longest(*(text.splitlines() for text in texts))
    lines = [(task, text) for row in rows for task, text in enumerate(row) if text is not None]
    return "".join(f"{form(task, n, text)}\n" for n, (task, text) in enumerate(lines))


def check(folder, rank):
    (first,) = diagnose(folder)
    assert (*brief(first), first["file"], first["line"]) == ("exception", rank, "/job/train.py", 12)
    assert first["message"].endswith("raised KeyError: 'label'")
    return first


@pytest.mark.parametrize("name", TIMES)
def test_a_log_for_each_pod(tmp_path, name):
    logs = {f"gpt-worker-{task}.log": interleaved(TIMES[name], [text]) for task, text in enumerate(texts_of_job())}
    check(write(tmp_path, logs), 2)


@pytest.mark.parametrize("name", [*TASKS, *PROCESSES])
def test_one_log_for_all(tmp_path, name):
    check(
        write(tmp_path, {"a.out": interleaved((TASKS | PROCESSES)[name], texts_of_job())}), 2 if name in TASKS else None
    )


@pytest.mark.parametrize("name", [*TIMES, *TASKS, *PROCESSES])
def test_a_prefix_makes_no_healthy_log_fail(tmp_path, name):
    harmless = [
        raised("ImportError: no apex") + "\n" + STEPS,
        STEPS + "Exception ignored in: <function Loader.__del__ at 0x7f>\n" + raised("AttributeError: x"),
        STEPS + raised("KeyboardInterrupt"),
    ]
    log = interleaved((TIMES | TASKS | PROCESSES)[name], harmless[:1] if name in TIMES else harmless)
    assert diagnose(write(tmp_path, {"a.log": log}), code=0) == []


@pytest.mark.parametrize(
    ("names", "rank"),
    [
        (["gpt-master-0.log", "gpt-worker-0.log", "gpt-worker-1.log", "gpt-worker-2.log"], 2),
        ([f"ml_gpt-worker-{task}_5f{task}a/pytorch/0.log" for task in range(4)], 2),
        (["gpt-0-x7k2p.log", "gpt-1-b9q4z.log", "gpt-2-m3n8r.log", "gpt-3-c5d6f.log"], 2),
        ([f"slurm-77-{task}.out" for task in range(4)], 2),
        ([f"node-{task}.log" for task in range(4)], None),
        ([f"slurm-{70 + task}.out" for task in range(4)], None),
    ],
)
def test_ranks_from_the_names_of_files(tmp_path, names, rank):
    check(write(tmp_path, dict(zip(names, texts_of_job(), strict=True))), rank)


def test_a_task_or_pod_that_ran_several_ranks_is_not_a_rank(tmp_path):
    texts = [of_rank(0, PEER_DIED), of_rank(8, PEER_DIED) + of_rank(9, CAUSE)]
    check(write(tmp_path / "a", {"a.out": interleaved(TASKS["srun"], texts)}), 9)
    check(write(tmp_path / "b", {"job-worker-0.log": texts[0], "job-worker-1.log": texts[1]}), 9)
    summary = "  rank      : 11 (local_rank: 3)\n  exitcode  : 1 (pid: 70)\n"
    stopped = "Received 15 death signal, shutting down workers\n"
    log = interleaved(TASKS["srun"], ["", f"{CAUSE}\n{summary}"]) + "srun: error: n2: task 1: Exited with exit code 1\n"
    check(write(tmp_path / "c", {"a.out": f"{log}0: {stopped}"}), 11)


def test_rays_own_list_gives_the_rank(tmp_path):
    listed = "".join(f"(Trainer pid=7) - (ip=10.0.0.9, pid={90 - r}) world_rank={r}, local_rank=0\n" for r in range(4))
    check(write(tmp_path / "a", {"a.log": listed + interleaved(PROCESSES["ray"], texts_of_job())}), 2)
    wrapper = (
        "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::Worker.run()\x1b[39m (pid=89, ip=10.0.0.9, actor_id=a)"
    )
    chain = "\n\nThe above exception was the direct cause of the following exception:\n\n"
    log = raised(wrapper) + CAUSE.partition(":")[2] + chain + raised("ray.train.base_trainer.TrainingFailedError: x")
    check(write(tmp_path / "b", {"a.log": listed + log}), 1)


def test_other_ranks_may_log_a_few_more_steps(tmp_path):
    texts = [FEW_STEPS * 4 + PEER_DIED, CAUSE]
    check(write(tmp_path, {"a.out": interleaved(TASKS["srun"], texts)}), 1)


def test_tracebacks_in_other_forms(tmp_path):
    boxed = "╭── Traceback (most recent call last) ──╮\n│ /job/train.py:12 in <module> │\n╰──╯\nKeyError: 'label'\n"
    for number, log in enumerate([boxed, json.dumps({"level": "info", "message": CAUSE}), f"10:00:01 failed: {CAUSE}"]):
        check(write(tmp_path / str(number), {"a.log": log}), None)
    assert diagnose(write(tmp_path / "cut", {"a.log": CAUSE[:-20]}))[0]["code"] == "cut-off-traceback"


def cancelled(reason):
    return f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T10:00:00 {reason}***\n"


@pytest.mark.parametrize(
    ("said", "code", "rank"),
    [
        (cancelled("DUE TO TIME LIMIT "), "time-limit", None),
        ("0: " + cancelled("DUE TO PREEMPTION "), "preempted", None),
        (cancelled("DUE TO JOB REQUEUE "), "preempted", None),
        ("srun: error: Node failure on n2\n" + cancelled("DUE TO NODE FAILURE, SEE LOG "), "node-lost", None),
        ("=>> PBS: job killed: walltime 3630 exceeded limit 3600", "time-limit", None),
        ("=>> PBS: job killed: mem 91kb exceeded limit 64kb", "host-out-of-memory", None),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "host-out-of-memory", None),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "time-limit", None),
        ("    Last State:  Terminated\n      Reason:  OOMKilled\n      Exit Code: 137", "host-out-of-memory", None),
        ("gpt-worker-2   0/1   OOMKilled   0   5m", "host-out-of-memory", 2),
        ("Message: The node was low on resource: memory.", "host-out-of-memory", None),
        ("Normal  Preempted  2m  default-scheduler  Preempted by pod 5f on node n2", "preempted", None),
        (
            raised("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
            "host-out-of-memory",
            None,
        ),
        (
            "0: slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n1: task 2: Out Of Memory",
            "host-out-of-memory",
            2,
        ),
        ("srun: error: n1: task 2: Killed\nsrun: error: n2: tasks 4-7: Killed", "killed", 2),
        ("srun: error: n1: task 2: Segmentation fault (core dumped)", "core-dump", 2),
        ("mpirun noticed that process rank 2 with PID 0 on node n1 exited on signal 9 (Killed).", "killed", 2),
        ("run.sh: line 9:  4411 Killed                  python train.py", "killed", None),
    ],
)
def test_how_platforms_end_a_job(tmp_path, said, code, rank):
    victims = interleaved(TASKS["srun"], [PEER_DIED] * 2)
    for number, log in enumerate([f"{STEPS}{said}\n", f"{STEPS}{victims}{said}\n"]):
        first = diagnose(write(tmp_path / str(number), {"slurm-7.out": log}))[0]
        assert brief(first) == (code, rank)
        assert code != "node-lost" or first["message"] == "the job lost a node: n2"


def watchdog(rank, op="_ALLGATHER_BASE", number=41, size=64, in_group=None):
    work = f"WorkNCCL(SeqNum={number}, OpType={op}, NumelIn={size}, NumelOut=9, Timeout(ms)=600000)"
    place = rank if in_group is None else in_group
    return f"[rank{rank}]:[E301 a.cpp:6] [Rank {place}] Watchdog caught collective operation timeout: {work} ran\n"


def test_what_came_before_a_time_limit_is_the_cause_and_what_came_after_is_not(tmp_path):
    limit = cancelled("DUE TO TIME LIMIT ")
    for number, (log, codes) in enumerate(
        [
            (STEPS + of_rank(1, CAUSE) + limit, ["exception", "time-limit"]),
            (STEPS + "".join(map(watchdog, (0, 1, 3))) + limit, ["hang", "time-limit"]),
            (STEPS + limit + FEW_STEPS + of_rank(1, CAUSE), ["time-limit"]),
            (STEPS + cancelled("DUE TO JOB REQUEUE ") + STEPS, []),
            (STEPS + cancelled("") + "srun: error: n1: task 0: Terminated\n", ["interrupted"]),
            (STEPS + '"OOMKilled": false,\nKilled 3 idle workers\n', []),
        ]
    ):
        found = diagnose(write(tmp_path / str(number), {"a.out": log}), code=int(number < 3))
        assert [finding["code"] for finding in found] == codes


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([watchdog(0), watchdog(1), watchdog(2, "BROADCAST"), watchdog(3)], ("collective-mismatch", 2)),
        ([watchdog(0), watchdog(1, size=32), watchdog(2)], ("collective-mismatch", 1)),
        ([watchdog(0), watchdog(1, "ALLREDUCE")], ("collective-mismatch", None)),
        ([watchdog(0), watchdog(1), watchdog(2, "ALLREDUCE", 7)], ("collective-timeout", 0)),
        ([watchdog(0, "SEND"), watchdog(1, "RECV")], ("collective-timeout", 0)),
        ([watchdog(0, "ALLTOALL_BASE"), watchdog(1, "ALLTOALL_BASE", size=3)], ("collective-timeout", 0)),
        ([watchdog(0), watchdog(1), watchdog(2, size=8, in_group=0)], ("collective-timeout", 0)),
    ],
)
def test_timeouts_in_different_collectives(tmp_path, lines, expected):
    assert brief(diagnose(write(tmp_path, {"a.log": "".join(lines)}))[0]) == expected


@given(st.lists(st.sampled_from([*TIMES.values(), *TASKS.values()]), min_size=1, max_size=2), st.text(max_size=30))
def test_a_prefix_never_takes_a_part_of_the_text(forms, noise):
    text = line = "KeyError: 10:00:00 step 3: x"
    for form in forms:
        line = form(2, 5, line)
    assert text in split_prefix(line).text
    split_prefix(f'{{"log":"{noise}')


@pytest.mark.parametrize(
    ("end", "verdict"),
    [
        ("", "INCONCLUSIVE"),
        ("epoch 1 step 40/40\nepoch 2 step 1/40\n", "INCONCLUSIVE"),
        ("step 40/400\n", "INCONCLUSIVE"),
        ("step 40/40  loss 2.1\n  saved  out\n", "NO FAILURE"),
        ("Training completed.\n", "NO FAILURE"),
    ],
)
def test_no_failure_needs_a_log_that_shows_the_end(tmp_path, end, verdict):
    code, out, _ = cli("diagnose", write(tmp_path, {"a.log": STEPS + end}))
    assert code == 0 and out.startswith(verdict)
