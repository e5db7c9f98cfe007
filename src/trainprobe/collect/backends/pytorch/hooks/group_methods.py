"""The methods of a process group, which are below every name that a script may have imported."""

# A process group's method: its public name, the argument that it reads, and the one that it writes.
METHODS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce": ("all_reduce", 0, 0),
    "allreduce_coalesced": ("all_reduce", 0, 0),
    "reduce": ("reduce", 0, 0),
    "broadcast": ("broadcast", 0, 0),
    "allgather": ("all_gather", 1, 0),
    "_allgather_base": ("all_gather_into_tensor", 1, 0),
    "all_gather_single": ("all_gather_into_tensor", 1, 0),
    "gather": ("gather", 1, 0),
    "scatter": ("scatter", 1, 0),
    "reduce_scatter": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base": ("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_single": ("reduce_scatter_tensor", 1, 0),
    "alltoall": ("all_to_all", 1, 0),
    "alltoall_base": ("all_to_all_single", 1, 0),
    "all_to_all_single": ("all_to_all_single", 1, 0),
    "send": ("send", 0, None),
    "recv": ("recv", None, 0),
    "recv_anysource": ("recv", None, 0),
}
