"""The errors of CANN, HCCL, torch_npu and MindSpore. CANN prints a code as `EI0002:` or as `Title(EI0002):`."""

from __future__ import annotations

from trainprobe.analysis.diagnose.rules.rule import Kind, Rule


def _codes(*codes: str) -> tuple[str, ...]:
    return tuple(form for code in codes for form in (f"{code}: ", f"({code})"))


def _numbers(*numbers: int) -> tuple[str, ...]:
    return tuple(form for number in numbers for form in (f"error code is {number}", f"ret[{number}]"))


NPU_MEMORY = (
    *_codes("EL0004", "EI0007", "EI0011"),
    *_numbers(207001),
    "NPU out of memory",
    "driver error:out of memory",
    "Memory not enough",
    "memory isn't enough",
    "Malloc device memory failed",
    "device memory is not enough",
    "Out of Memory!!!",
)
NPU_ORDINAL = (*_codes("EL0002"), *_numbers(107001), "valid device range is", "please check if device id is valid")
NPU_HARDWARE = (*_numbers(507010, 507053, 507054, 507055), "UCE ERROR", "MULTI BIT ECC ERROR", "Multi-bit ECC error")
HCCL_MISMATCH = (*_codes("EI0005"), "CMD information ", "are inconsistent between ranks")

RULES = [
    Rule(
        "cann-not-found",
        Kind.CAUSE,
        "cannot load CANN",
        (
            *(f"lib{name}.so: cannot open" for name in ("hccl", "ascendcl", "ascend_hal", "ge_runner", "opapi")),
            "No module named 'tbe'",
            "No module named 'te'",
            *_codes("E40020"),
            *_numbers(561107, 500001),
            "init env failed",
        ),
        "Source CANN's set_env.sh before the launch, and extend PYTHONPATH and LD_LIBRARY_PATH without replacing "
        "them. Install the Python packages that CANN needs (decorator, attrs, sympy, scipy, psutil). In a "
        "container, mount the driver.",
    ),
    Rule(
        "npu-unavailable",
        Kind.CAUSE,
        "cannot open its NPU",
        (*_codes("EL0001", "EL0005", "EL0015"), *_numbers(507008, 507033, 507899)),
        "See `npu-smi info`: another job or container may hold the device, or the driver may not match CANN.",
    ),
    Rule(
        "hccl-previous-job",
        Kind.CAUSE,
        "found its NPU still held by an earlier job",
        (*_codes("EJ0001"), "Maybe the last training process is running"),
        "End the earlier job's processes (`npu-smi info` lists them), wait ten seconds, and start again.",
    ),
    Rule(
        "hccl-port-taken",
        Kind.CAUSE,
        "could not use one of HCCL's ports, which is already taken",
        (*_codes("EJ0003", "EI0019", "EI0020"), "whether the port is being used by other process"),
        "End the job that holds it, or move HCCL's ports with HCCL_IF_BASE_PORT; ranks that share an NPU need "
        "HCCL_NPU_SOCKET_PORT_RANGE.",
    ),
    Rule(
        "hccl-rank-table",
        Kind.CAUSE,
        "was given a rank table that does not fit the cluster",
        (*_codes("EI0004", "EI0014", "EI0017"), "ranktable or rank is invalid"),
        "Make RANK_TABLE_FILE agree with each server's /etc/hccn.conf, or unset it and let the ranks find each other.",
    ),
    Rule(
        "hccl-setting",
        Kind.CAUSE,
        "has an HCCL setting or argument that is invalid, or differs from the other ranks'",
        (*_codes("EI0001", "EI0003", "EI0008", "EI0016"), "rankList for disabled tls", "device ip family["),
        "Correct the setting that the line names, on all nodes. TLS is set per NPU: `hccn_tool -i N -tls -g` shows it.",
    ),
    Rule(
        "hccl-link-down",
        Kind.CAUSE,
        "has an NPU whose network link is down or misconfigured",
        _codes("EI0009", "EI0010", "EJ0002", "EJ0004"),
        "Check the port with `hccn_tool -i N -link -g`, `-ip -g` and `-optical -g`, or leave that node out.",
    ),
    Rule(
        "operator-missing",
        Kind.CAUSE,
        "called an operator that this CANN has no kernel for",
        (
            *_codes("EZ3002", "EZ3003"),
            *_numbers(561003, 561112),
            "Cannot find bin of op",
            "Parse dynamic kernel config fail",
        ),
        "Install the kernels (ops) package of this CANN release and chip. If it is installed, the operator lacks "
        "this dtype or format: cast the input, or run that call on the CPU.",
    ),
    Rule(
        "operator-arguments",
        Kind.CAUSE,
        "gave an NPU operator arguments that it refuses",
        (*_codes("EZ1001"), *_numbers(161001, 161002, 561001, 561002)),
        "Change the dtype, shape or layout that the line names: NPU operators accept less than CUDA's do.",
    ),
    Rule(
        "operator-compilation",
        Kind.CAUSE,
        "could not compile an NPU operator",
        (*_codes("E40021", "EB0000", "E80012"), "Failed to compile Op", "Compile operator failed"),
        "Check that operator's inputs. With the kernels package installed, "
        "`torch_npu.npu.set_compile_mode(jit_compile=False)` avoids compiling.",
    ),
    Rule(
        "hccl-peer-lost",
        Kind.WAITED,
        "waited in HCCL for a device that had exited, hung or lost its link",
        ("Cluster Exception Location",),
        "The line gives that device's server address and id: read its log and plog, and check its link.",
    ),
    Rule(
        "hccl-connect-timeout",
        Kind.WAITED,
        "could not set up its HCCL links in time",
        (
            *_codes("EI0006", "EI0015"),
            "Getting socket times out",
            "get socket timeout",
            "wait socket establish timeout",
            "LINK_ERROR_INFO",
            "Failed to connect agent[",
        ),
        "Read the peer's log first. If it was only late, raise HCCL_CONNECT_TIMEOUT. If both ends timed out, check "
        "that TLS is set alike on all NPUs (`hccn_tool -i N -tls -g`), their links, and HCCL_SOCKET_IFNAME.",
        suspects=r"Failed to connect agent\[([\d,]+)",
    ),
    Rule(
        "hccl-notify-timeout",
        Kind.WAITED,
        "gave up waiting for another rank in an HCCL collective",
        (
            *_codes("EI0002", "EE1002"),
            *_numbers(507048, 507046, 107020),
            "Notify register",
            "kernel_name=aiv_",
            *(f"{what} wait timeout occurred" for what in ("event", "notify")),
        ),
        "Look at the ranks without this error. If all have it, they call different collectives or have different "
        "amounts of data; if one is only slow, raise HCCL_EXEC_TIMEOUT.",
    ),
    Rule(
        "npu-kernel-fault",
        Kind.CAUSE,
        "had an operator fault on the NPU",
        (
            *_codes("E39999", "E30008"),
            *_numbers(507014, 507015, 507017, 507018, 507034, 507035),
            *(f"{core} kernel execut" for core in ("Aicore", "Aicpu")),
            *(f"there is an {core} error" for core in ("aicore", "aivec")),
        ),
        "The usual causes are an index out of range, and a host tensor among the inputs. plog names the kernel; "
        "ASCEND_LAUNCH_BLOCKING=1 makes the traceback point at its call.",
    ),
    Rule(
        "hccl-link-error",
        Kind.NETWORK,
        "lost its link to another NPU",
        (*_codes("EI0012", "EI0013", "EI0018"), *_numbers(507056), "cqe error status", "error cqe status"),
        "Unless the peer died, check both ports with `hccn_tool -i N -link_stat -g`, and the switch between them.",
    ),
    Rule(
        "cluster-registration",
        Kind.CAUSE,
        "was refused by MindSpore's scheduler",
        ("Repeated registration node", "registered repeatedly", "is extra or rank id exceeds"),
        "End any scheduler left from an earlier job or change the port, and give every node its own NODE_RANK.",
    ),
    Rule(
        "scheduler-lost-worker",
        Kind.WAITED,
        "saw a worker's heartbeat stop",
        ("is timed out. It may exit", "is the first one timed out", "total number of timed out node"),
        "Read that worker's log. If it was only busy, raise MS_NODE_TIMEOUT.",
        suspects=r"node list is: \D{,20}([\d, ]+)",  # its "first one" is only the lowest
    ),
    Rule(
        "cann-error",
        Kind.VAGUE,
        "had an error inside CANN",
        (
            *_codes("EE1001", *(f"E{module}9999" for module in "ZEIHJLGK1248")),
            *("Ascend Error Message", "The Inner error is reported as above"),
            *(f"{part} function error" for part in ("NPU", "OPS", "HCCL")),
            "HCCL error in:",
            *(f") ERR0{module}" for module in range(4)),
        ),
        "The first [ERROR] line of that rank's plog has the detail; diagnosis mode gathers plog beside the logs.",
    ),
    Rule(
        "plog-error",
        Kind.VAGUE,
        "logged an error in CANN",
        tuple(f"[ERROR] {module}(" for module in ("HCCL", "HCCP", "RUNTIME", "ASCENDCL", "DRV", "GE", "OP", "AICPU")),
        "Read the plog from that line. Its first error is the closest to the cause.",
    ),
]
