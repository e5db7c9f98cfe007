"""The known errors. Where several rules fit one line, the first of them holds."""

from __future__ import annotations

from trainprobe.analysis.diagnose.rules import ascend as ascend
from trainprobe.analysis.diagnose.rules.rule import Kind, Rule

# What schedulers say when they end a job: Slurm, PBS, LSF, Kubernetes, Ray and YARN.
_SCHEDULERS_MEMORY = (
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
_SCHEDULERS = [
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
EXCEPTION = Rule("exception", Kind.EXCEPTION, "raised an exception", (), "Its traceback is in the log.")
EXIT_CODE = Rule("exit-code", Kind.VAGUE, "exited", (), "It gave no error that is known here; read the end of its log.")
CUT_OFF = Rule(
    "cut-off-traceback",
    Kind.VAGUE,
    "began a traceback that is cut off",
    (),
    "The process was killed while it wrote, or the log is incomplete. Fetch the whole log.",
)
NATIVE_CRASH = Rule(
    "native-crash",
    Kind.VAGUE,
    "crashed in native code",
    ("Fatal Python error: ",),
    "Check that the extensions called there were built for this release of the framework. Diagnosis mode "
    "names the last operator; `ulimit -c unlimited` gives a core for gdb.",
)

_MEMORY = [
    Rule(
        "device-out-of-memory",
        Kind.CAUSE,
        "ran out of device memory",
        (
            *("CUDA out of memory", "CUDA error: out of memory", "HIP out of memory", "'out of memory'"),
            *("CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "Failed to CUDA calloc"),
            *ascend.NPU_MEMORY,
        ),
        "Lower the micro-batch size, recompute activations, or shard further. If the job's own use is small, "
        "another process holds the device.",
    ),
    Rule(
        "shared-memory-full",
        Kind.CAUSE,
        "ran out of shared memory",
        (
            *("insufficient shared memory", "out of shared memory", "killed by signal: Bus error"),
            *("unable to write to file </torch_", "unable to allocate shared memory", "failed to extend /dev/shm"),
            *("while creating shared memory segment", "posix_fallocate failed"),
        ),
        "Enlarge /dev/shm (`--shm-size` or `--ipc=host` in Docker, a memory volume in Kubernetes), or use fewer "
        "loader workers.",
    ),
    Rule(
        "host-out-of-memory",
        Kind.CAUSE,
        "ran out of host memory",
        (
            *("can't allocate memory", "[Errno 12] Cannot allocate memory", "std::bad_alloc", "_ArrayMemoryError"),
            *("MemoryError", "oom-kill", "oom_kill event", "Out of memory: Killed process"),
            *_SCHEDULERS_MEMORY,
        ),
        "Give the job more memory, or load less in each rank: fewer loader workers, and a checkpoint that is "
        "mapped or sharded instead of read whole by every rank.",
        requires=r'^(?!.*(OutOfMemoryError|OOMKilled"?[:=] ?[Ff]alse))|running low on memory',
    ),
    Rule(
        "loader-killed",
        Kind.CAUSE,
        "had a loader worker killed with SIGKILL",
        ("killed by signal: Killed",),
        "Nearly always the host has run out of memory: `dmesg` confirms it. Use fewer loader workers, or a dataset "
        "that does not hold large Python lists, which each worker copies.",
    ),
]

_DEVICES = [
    Rule(
        "no-such-device",
        Kind.CAUSE,
        "asked for a device that its node does not have",
        ("invalid device ordinal", "No CUDA GPUs are available", "no GPUs found", *ascend.NPU_ORDINAL),
        "Start no more workers on a node than it has visible devices, and choose the device by the local rank.",
    ),
    Rule(
        "device-hardware",
        Kind.CAUSE,
        "has a faulty device",
        ("uncorrectable ECC error", "uncorrectable NVLink error", "fallen off the bus", *ascend.NPU_HARDWARE),
        "Leave that node out and resume from the last checkpoint; have the device reset or replaced.",
    ),
    Rule(
        "cuda-assert",
        Kind.CAUSE,
        "failed an assertion in a CUDA kernel",
        ("device-side assert triggered", "`srcIndex < srcSelectDimSize` failed", "t < n_classes` failed"),
        "An index is most likely out of range: compare token ids and labels with the vocabulary and class counts. "
        "CUDA_LAUNCH_BLOCKING=1 makes the traceback point at the call.",
    ),
    Rule(
        "cuda-illegal-access",
        Kind.CAUSE,
        "had a CUDA kernel fault",
        ("an illegal memory access", "misaligned address", "unspecified launch failure", "an illegal instruction was"),
        "CUDA_LAUNCH_BLOCKING=1 makes the traceback point at the call. If it is always the same GPU, look for Xid "
        "lines in `dmesg` there.",
    ),
    Rule(
        "cuda-no-kernel",
        Kind.CAUSE,
        "runs code that was not built for its GPU",
        ("no kernel image is available", "with an unsupported toolchain", "invalid device function"),
        "Install a PyTorch for this GPU's compute capability, and rebuild extensions with it in TORCH_CUDA_ARCH_LIST.",
    ),
    Rule(
        "cuda-driver",
        Kind.CAUSE,
        "has an NVIDIA driver that does not fit its CUDA",
        (
            *("driver version is insufficient", "driver on your system is too old", "library version mismatch"),
            *("Found no NVIDIA driver", "unsupported display driver", "forward compatibility was attempted"),
        ),
        "Update the driver and restart the node, or install the build of PyTorch for the CUDA that `nvidia-smi` shows.",
    ),
    Rule(
        "cuda-fabric",
        Kind.CAUSE,
        "cannot use its node's NVLink fabric",
        ("system not yet initialized", "transport/nvls.cc", "Failed to bind NVLink SHARP"),
        "Restart nvidia-fabricmanager, of the driver's own version, and reset the GPUs. NCCL_NVLS_ENABLE=0 works "
        "around a fault in NVLS.",
        requires="NCCL WARN|not yet initialized|SHARP",
    ),
    Rule(
        "device-busy",
        Kind.CAUSE,
        "found its GPU held by another process",
        ("busy or unavailable",),
        "End that process (`nvidia-smi` lists it). In exclusive mode, each rank must touch only its own GPU.",
    ),
    Rule(
        "nccl-duplicate-gpu",
        Kind.CAUSE,
        "shares its GPU with another rank",
        ("Duplicate GPU detected", "Ranks are using the same GPU"),
        "Call `torch.cuda.set_device(LOCAL_RANK)` before the first collective, with one worker per GPU.",
    ),
    Rule(
        "nccl-peer-access",
        Kind.CAUSE,
        "cannot reach another GPU of its node directly",
        ("peer access is not supported", "failed to peer with device", "peer mapping resources exhausted"),
        "Turn PCI ACS and the IOMMU off, or set NCCL_P2P_DISABLE=1.",
    ),
    Rule(
        "infiniband-setup",
        Kind.CAUSE,
        "could not set up InfiniBand or RoCE",
        tuple(f"Call to ibv_{call}" for call in ("reg_mr", "create_qp", "create_cq", "modify_qp", "open_device")),
        "For ibv_reg_mr and ibv_create_*, lift the locked-memory limit (`ulimit -l unlimited`). For ibv_modify_qp, "
        "check NCCL_IB_GID_INDEX and NCCL_IB_HCA. NCCL_IB_DISABLE=1 falls back to sockets.",
    ),
]

_JOB = [
    Rule(
        "network-interface",
        Kind.CAUSE,
        "has no usable network interface",
        (
            *("no socket interface found", "no interface found", "is neither AF_INET"),
            *("Unable to find address for", "Unable to find interface"),
        ),
        "Set NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or HCCL_SOCKET_IFNAME to an interface that `ip addr` shows on "
        "that node, and that reaches the others.",
    ),
    Rule(
        "port-taken",
        Kind.CAUSE,
        "could not use its port, which is already taken",
        ("failed to listen on any local", "Address already in use", "EADDRINUSE", "Failed to bind socket"),
        "End the job that holds it, or choose another MASTER_PORT, the same on all nodes.",
        requires=r"^(?!.*has failed to bind to)|failed to listen",  # of two address families, one may fail harmlessly
    ),
    Rule(
        "unknown-host",
        Kind.CAUSE,
        "cannot resolve the master's name",
        ("DNS resolution failed", "DNS resolution has failed"),
        "Correct MASTER_ADDR, or give it as an IP address.",
    ),
    Rule(
        "disk-full",
        Kind.CAUSE,
        "could not write because the disk is full",
        ("No space left on device", "Disk quota exceeded", "failed writing file"),
        "Free space or quota where it writes, or keep fewer checkpoints.",
    ),
    Rule(
        "too-many-files",
        Kind.CAUSE,
        "ran out of file descriptors",
        ("Too many open files", "received 0 items of ancdata"),
        "Raise `ulimit -n`, or keep fewer tensors that loader workers made.",
    ),
    Rule(
        "ddp-unused-parameters",
        Kind.CAUSE,
        "left parameters out of its loss under DDP",
        ("Expected to have finished reduction in the prior iteration",),
        "Freeze or remove them (TORCH_DISTRIBUTED_DEBUG=DETAIL names them), or pass find_unused_parameters=True.",
    ),
    Rule(
        "ddp-reentrant",
        Kind.CAUSE,
        "ran backward twice through one parameter under DDP",
        ("Expected to mark a variable ready only once",),
        "Checkpoint with use_reentrant=False, or pass static_graph=True to DDP.",
    ),
    Rule(
        "models-differ",
        Kind.CAUSE,
        "built a different model from the other ranks",
        ("DDP expects same model across all ranks", "appears not to match sizes of the same param"),
        "Build the same model on every rank. A count of 0 parameters means that the other rank came late.",
    ),
    Rule(
        "parallel-layout",
        Kind.CAUSE,
        "has a parallel layout that does not fit the number of workers",
        ("is not divisible by", "Invalid parallel dims", "Mesh should not be bigger than"),
        "Make dp_replicate * dp_shard * cp * tp * pp equal to WORKER_NUM; expert parallelism is not part of it.",
        requires=r"(?i)world[ _]size",
    ),
    Rule(
        "graph-build",
        Kind.CAUSE,
        "could not build its graph",
        ("analyze_fail.", "torch._dynamo.exc.", "torch._inductor.exc."),
        "Correct the code at that line, or run that part eagerly. MindSpore's analyze_fail.ir and PyTorch's "
        "compile_failure.txt have the compiler's report.",
        requires=r"analyze_fail\.(ir|dat)|exc\.\w+:",
    ),
    Rule(
        "hangup",
        Kind.CAUSE,
        "was ended when its terminal closed",
        ("Received 1 death signal", "Signals.SIGHUP death signal", "got signal: 1"),
        "nohup does not protect torchrun. Use tmux or setsid, or `trainprobe launch --join false`.",
        requires=r"death signal|got signal: 1\b",
    ),
]

_BETWEEN_RANKS = [
    Rule(
        "collective-mismatch",
        Kind.MISMATCH,
        "was in a collective whose size or kind differs between ranks",
        (
            *("op.preamble.length <= op.nbytes", "Detected mismatch between collectives", "essage truncated"),
            *ascend.HCCL_MISMATCH,
        ),
        "Every rank must call the same collectives in the same order, with the same shapes. Diagnosis mode names "
        "the rank and line that differ.",
    ),
    Rule(
        "collective-timeout",
        Kind.WAITED,
        "gave up waiting for another rank in a collective",
        (
            *("caught collective operation timeout", "ms for recv operation", "ms for send operation"),
            *("failed to pass monitoredBarrier", "Timeout at NCCL work", "Operation timed out!"),
            *(" wait receiving [", "Launch kernel failed, name:Default/AllReduce"),
        ),
        "A rank was stuck, skipped the collective, or was only slow (preparing data, evaluating, saving). If slow, "
        "raise `timeout` in init_process_group; otherwise diagnosis mode shows the stack of each rank.",
        suspects=r"Ranks? ([\d, ]+) failed to pass monitoredBarrier",
    ),
    Rule(
        "bystander",
        Kind.ECHO,
        "had no collective under way when another rank timed out",
        ("ast enqueued NCCL work", "ast enqueued HCCL work"),
        "Find what keeps it from the next collective; diagnosis mode shows its stack.",
        requires=r"enqueued [NH]CCL work: (-?\d+), last completed [NH]CCL work: \1\b",
    ),
    Rule(
        "rendezvous-timeout",
        Kind.WAITED,
        "gave up waiting for the other workers to join",
        (
            *("seconds waiting for clients", "client socket has timed out", "in store based barrier", "Socket Timeout"),
            *("RendezvousTimeoutError", "wait timeout after", "Topology build timed out", "Failed to build cluster"),
            "Failed to register the compute graph node",
        ),
        "Check that every node was started, with the same WORKER_NUM, MASTER_ADDR and MASTER_PORT and its own "
        "NODE_RANK, and that they reach node 0. A large cluster may need a longer CLUSTER_TIME_OUT.",
        requires=r"^(?!.*retry\()",
    ),
    Rule(
        "infiniband-error",
        Kind.NETWORK,
        "lost packets on InfiniBand or RoCE",
        ("Got completion with error", "Got completion from peer", "async fatal event"),
        "Unless the peer died, test the link with ib_write_bw. On RoCE, check NCCL_IB_GID_INDEX (often 3); on a "
        "large fabric, raise NCCL_IB_TIMEOUT.",
    ),
    Rule(
        "network-unreachable",
        Kind.NETWORK,
        "cannot connect to another node",
        (
            *("socketStartConnect: ", "socketPollConnect: ", "NCCL WARN Connect to", "connectFullMesh failed"),
            *("No route to host", "Network is unreachable", "exceeded error retry count"),
        ),
        "Unless the peer died, name the interface that joins the nodes in NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME "
        "or HCCL_SOCKET_IFNAME, and open the firewall between them.",
        requires=r"(?i)nccl|gloo|c10d|socket(Start|Poll)",
    ),
    Rule(
        "peer-died",
        Kind.ECHO,
        "lost its connection to a rank that had died",
        (
            *("Connection closed by peer", "Connection reset by peer", "closed by remote peer", "Broken pipe"),
            *("remote process exited", "ncclRemoteError", "Connection was likely closed", "communicator was aborted"),
            *("RendezvousConnectionError", "RendezvousClosedError", "SUSPECT REMOTE ERROR", "Failed to send heartbeat"),
            *("state of the cluster is error", "state of cluster is error", "dump signal"),
        ),
        "The cause is in that rank's log; gather the logs of all nodes into one folder.",
        requires=r"(?i)gloo|[nh]ccl|c10d|Dist\w+Error|store|Rendezvous|REMOTE ERROR|mindspore|cluster|^RuntimeError",
    ),
]

_WRAPPERS = [
    Rule(
        "nccl-error",
        Kind.VAGUE,
        "had an error inside NCCL",
        ("NCCL error in", "ncclSystemError", "ncclInternalError", "ncclUnhandledCudaError", "NCCL WARN Cuda failure"),
        "With NCCL_DEBUG=INFO, which general mode sets, the NCCL WARN line before it has the detail.",
    ),
    Rule(
        "cuda-error",
        Kind.VAGUE,
        "had an error inside CUDA",
        ("CUDA error: ", "cuDNN error: "),
        "CUDA reports errors late: CUDA_LAUNCH_BLOCKING=1 makes the traceback point at the call.",
    ),
    Rule("native-exception", Kind.VAGUE, "had an uncaught C++ exception", ("  what():  ",), NATIVE_CRASH.advice),
    NATIVE_CRASH,
    Rule("core-dump", Kind.VAGUE, "crashed in native code", ("(core dumped)",), NATIVE_CRASH.advice),
]

RULES = [*_MEMORY, *_DEVICES, *ascend.RULES, *_SCHEDULERS, *_JOB, *_BETWEEN_RANKS, *_WRAPPERS]
RULES.sort(key=lambda rule: rule.kind is Kind.VAGUE)
BY_CODE = {rule.code: rule for rule in (EXCEPTION, *RULES, CUT_OFF, EXIT_CODE)}
ORDER = {code: place for place, code in enumerate(BY_CODE)}
