"""What schedulers say when they end a job: Slurm, PBS, LSF, Kubernetes, Ray and YARN."""

from __future__ import annotations

from trainprobe.analysis.diagnose.rules.rule import Kind, Rule

MEMORY = (
    *(": Out Of Memory", "Exceeded job memory limit", "Exceeded step memory limit", "Memory cgroup out of memory"),
    *("job killed: mem", "job killed: vmem", "TERM_MEMLIMIT: ", "OOMKilled", "low on resource: memory"),
    *("node running low on memory", "killed due to memory pressure"),
    *("for exceeding memory limits", "beyond physical memory limits"),
)
_RESUME = "Resume from the last checkpoint."

NODE_LOST = Rule(
    "node-lost",
    Kind.CAUSE,
    "lost a node",
    (
        *("DUE TO NODE ", "Node failure on ", "NodeLost", "NodeNotReady", "imminent node shutdown"),
        *("has been marked dead because", "NodeDiedError", "because its node has died"),
    ),
    f"The machine went down or lost its network; the script is not at fault. Leave that node out. {_RESUME}",
    requires=r"^(?!.*preempt)",
    ends_job=True,
    node=r"Node failure on ([\w.,\[\]-]+)|DUE TO NODE (\S+) FAILURE|node name: ([\w.-]+)",
)
TIME_LIMIT = Rule(
    "time-limit",
    Kind.CAUSE,
    "reached its time limit",
    (
        *("DUE TO TIME LIMIT", "job killed: walltime", "TERM_RUNLIMIT: ", "MaxRuntimeExceeded"),
        *("longer than specified deadline", "longer than the specified deadline"),
    ),
    "Ask for more time, or resume from the last checkpoint.",
    ends_job=True,
)
RULES = [
    NODE_LOST,
    Rule(
        "preempted",
        Kind.CAUSE,
        "was preempted or requeued by its scheduler",
        (
            *("DUE TO PREEMPTION", "DUE TO JOB REQUEUE", "TERM_PREEMPT: ", "TERM_REQUEUE_", "PreemptionByScheduler"),
            *("Preempted by ", "Preempted in order to", "node was preempted", "EvictionByEvictionAPI"),
            "The node was low on resource: ",
        ),
        f"{_RESUME} Save on SIGTERM, or ask for a queue or nodes that are not preempted.",
        ends_job=True,
    ),
    TIME_LIMIT,
]
