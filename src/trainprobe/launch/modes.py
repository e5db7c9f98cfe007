"""The variables that make a mode, by each library's own names. One that the user has set is left as it is."""

from __future__ import annotations

import os

from trainprobe.common.loopback import INTERFACES
from trainprobe.launch.log_layout import Layout
from trainprobe.launch.plan import Plan

# For info, and for errors only. HCCL logs through CANN. NCCL's least is WARN.
_LEVELS = {"ASCEND_GLOBAL_LOG_LEVEL": ("1", "3"), "NCCL_DEBUG": ("INFO", "WARN")}
# GLOG_v would turn on the verbose logs of a PyTorch that was built with glog.
_FRAMEWORK_LEVELS = {"torchrun": {"TORCH_CPP_LOG_LEVEL": ("INFO", "ERROR")}, "msrun": {"GLOG_v": ("1", "3")}}
_FLIGHT_RECORDERS = ("TORCH_FR_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE")
_FLIGHT_ENTRIES = "256"


def mode_variables(plan: Plan, layout: Layout, rank: int | None) -> dict[str, str]:
    is_fast = plan.mode == "performance"
    variables = {name: levels[is_fast] for name, levels in {**_LEVELS, **_FRAMEWORK_LEVELS[plan.engine]}.items()}
    variables |= {"ASCEND_GLOBAL_EVENT_ENABLE": "0" if is_fast else "1", "PYTHONUNBUFFERED": "1"}
    variables |= INTERFACES if plan.loopback else {}
    if plan.engine == "msrun":
        variables |= {"MS_OM_PATH": layout.mindspore, "MS_RDR_ENABLE": "1" if plan.types else "0"}
        # Its info lines go to files, and only warnings and errors to the rank's log as well.
        variables |= {} if is_fast else {"GLOG_logtostderr": "0", "GLOG_log_dir": layout.mindspore}
        variables |= {"MS_RDR_MODE": "1", "MS_RDR_PATH": layout.mindspore} if plan.types else {}
    elif is_fast:
        variables["TORCH_FR_BUFFER_SIZE"] = "0"
    if rank is None:
        # The scheduler calls itself rank 0.
        variables |= {name: layout.scheduler_folder for name, value in variables.items() if value == layout.mindspore}
    else:
        variables |= {"ASCEND_PROCESS_LOG_PATH": layout.plog(rank), "ASCEND_DUMP_PATH": layout.device_dumps(rank)}
        if "crash" in plan.types:
            variables["ASCEND_DUMP_SCENE"] = "aic_err_norm_dump"
        if "hang" in plan.types:
            variables["HCCL_ENTRY_LOG_ENABLE"] = "1"
        if "hang" in plan.types and plan.engine == "torchrun":
            variables |= dict.fromkeys(_FLIGHT_RECORDERS, _FLIGHT_ENTRIES)
            variables["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1"
            variables["TORCH_FR_DUMP_TEMP_FILE"] = os.path.join(layout.rank_folder(rank), "nccl_trace_rank_")
    return {name: value for name, value in variables.items() if name not in os.environ}
