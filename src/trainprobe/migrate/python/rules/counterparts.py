"""The names in `torch.cuda` and `torch.profiler`, and those of NCCL, where they are imported or used."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from trainprobe.migrate.places import Edit, Goal, Place
from trainprobe.migrate.python.preamble import Helpers, cpu_stand_ins
from trainprobe.migrate.python.rules.methods import pinning_place
from trainprobe.migrate.python.tree import Link, Node, Tree, imported, keyword, last_word, module_of

_NAMESPACE = re.compile(
    r"torch(\.cuda(\.(memory|random|streams|graphs|nvtx|comm|nccl|profiler|amp\.(autocast_mode|grad_scaler)))?|\.profiler)?"
)
_MODULES = re.compile(r"^(memory|random|streams|graphs)\.|(?<=^amp\.)(autocast_mode|grad_scaler)\.")
_RENAMED = {"CUDAGraph": "NPUGraph", "nvtx.range": "mstx"}
_PORTABLE = ("OutOfMemoryError",)
_ANSWERED_OTHERWISE = (
    "get_device_capability",
    "current_blas_handle",
    "change_current_allocator",
    "MemPool",
    "use_mem_pool",
)
_PROFILER = ("profile", "schedule", "tensorboard_trace_handler", "ProfilerActivity", "ProfilerAction")
_PROFILER_OPTIONS = {"activities", "schedule", "on_trace_ready", "record_shapes", "profile_memory"}
_PROFILER_OPTIONS |= {"with_stack", "with_flops", "with_modules"}
_BY_HAND = "It has no safe equivalent. Port it by hand."


def places(tree: Tree, goal: Goal, helpers: Helpers) -> Iterator[Place]:
    return _Counterparts(tree, goal, helpers).places()


class _Counterparts:
    def __init__(self, tree: Tree, goal: Goal, helpers: Helpers) -> None:
        self._tree, self._goal, self._helpers = tree, goal, helpers
        self._rebound: set[Node] = set()  # imports that are rewritten, so that their names' uses need not be
        self._moves_profiler = goal.to == "npu" and self._profiler_is_portable()

    def places(self) -> Iterator[Place]:
        for statement in self._tree.imports:
            yield from self._import(statement)
        for chain in self._tree.chains:
            if chain[-1].name.startswith("torch.cuda.") or chain[-1].name == "torch.cuda":
                yield from self._cuda(chain)
            elif chain[-1].name.startswith("torch.profiler."):
                yield from self._profiler(chain)
            elif chain[-1].name.startswith("torch."):
                yield from self._other(chain)

    def _counterpart(self, name: str) -> str | None:
        if name.startswith("torch.profiler."):
            return name.replace("torch", "torch_npu", 1) if self._moves_profiler and name[15:] in _PROFILER else None
        written = name.removeprefix("torch.cuda.")
        member, release = _MODULES.sub("", written), self._goal.release
        if written == name or member in _ANSWERED_OTHERWISE:
            return None
        if self._goal.to == "any" and member.startswith("nvtx."):
            is_known = member[5:] in re.findall(r"\w+", cpu_stand_ins()["nvtx"])
            return f"{self._helpers['nvtx']}{member[4:]}" if is_known else None
        if member == "nvtx.range" and not release.defines("npu.mstx.range_push"):
            return None  # it came with the context manager
        renamed = _RENAMED.get(member, member.replace("nvtx.", "mstx."))
        on_npu = next((own for own in (renamed, written) if own == "amp" or release.defines(f"npu.{own}")), None)
        if self._goal.to == "npu":
            return on_npu and f"torch_npu.npu.{on_npu}"
        is_everywhere = on_npu == member and member.partition(".")[0] in cpu_stand_ins()
        return f"{self._helpers['accelerator']}.{member}" if is_everywhere else None

    def _import(self, statement: cst.Import | cst.ImportFrom) -> Iterator[Place]:
        tree = self._tree
        if isinstance(statement.names, cst.ImportStar):
            if isinstance(statement, cst.ImportFrom) and (module := module_of(statement)).startswith("torch.cuda"):
                message = f"the names from `{module} import *` cannot be followed"
                yield Place(tree.start(statement), "error", "cuda-api", message, "Import each by name.", module)
            return
        names = imported(statement)
        moved = {bound: new for bound, name in names if self._is_rebindable(name) and (new := self._counterpart(name))}
        if not moved:
            return
        start = tree.start(statement)
        indent = tree.lines.text[tree.lines.start_of(start) : start]
        if indent.strip() or "#" in tree.text(statement):
            return
        kept = [tree.text(alias) for alias, own in zip(statement.names, names, strict=True) if own[0] not in moved]
        opening = f"from {module_of(statement)} import" if isinstance(statement, cst.ImportFrom) else "import"
        lines = [f"{opening} {', '.join(kept)}"] * bool(kept)
        homes: dict[str, list[str]] = {}
        for bound, new in moved.items():
            home, _, member = new.rpartition(".")
            if self._goal.to == "any" or home.endswith("mstx"):
                lines += ["from torch_npu.npu import mstx"] * (self._goal.to == "npu")
                lines.append(f"{bound} = {new.removeprefix('torch_npu.npu.')}")
            else:
                homes.setdefault(home, []).append(member if member == bound else f"{member} as {bound}")
        lines += [f"from {home} import {', '.join(members)}" for home, members in homes.items()]
        self._rebound.add(statement)
        name = next(name for bound, name in names if bound in moved)
        edits = tree.replace(statement, (tree.lines.newline + indent).join(dict.fromkeys(lines)))
        yield self._moved(statement, name, moved[next(iter(moved))], edits)

    @staticmethod
    def _is_rebindable(name: str) -> bool:
        """Not those whose edit depends on how they are used."""
        return not _NAMESPACE.fullmatch(name) and not name.endswith((".is_available", ".get_device_properties"))

    def _is_handled(self, root: Link) -> bool:
        """Where the first word is imported or assigned, it has been rewritten or listed already."""
        if _NAMESPACE.fullmatch(root.name) or not isinstance(root.node, cst.Name):
            return False
        values = self._tree.values(root.node)
        is_assigned = not any(isinstance(value, cst.Import | cst.ImportFrom) for value in values)
        is_rebound = not self._rebound.isdisjoint(values) and self._is_rebindable(root.name)
        return is_assigned or (is_rebound and self._counterpart(root.name) is not None)

    def _moved(self, node: Node, name: str, new: str, edits: list[Edit]) -> Place:
        code = "cuda-profiler" if name.startswith("torch.profiler") else "cuda-api"
        message = f"`{name}` profiles only CUDA devices" if code == "cuda-profiler" else f"`{name}` needs CUDA"
        advice = f"Use `{new}`." if self._goal.to == "npu" else "Use the module of the current device."
        return Place(self._tree.start(node), "error", code, message, advice, name, edits)

    def _stuck(self, node: Node, name: str, advice: str = _BY_HAND) -> Place:
        return Place(self._tree.start(node), "error", "cuda-api", f"`{name}` needs CUDA", advice, name, needs_cuda=True)

    def _cuda(self, chain: list[Link]) -> Iterator[Place]:
        tree, root = self._tree, chain[0]
        leaves = [link for link in chain if not _NAMESPACE.fullmatch(link.name)]
        if self._is_handled(root):
            return
        if not leaves:
            holder = tree.parents[chain[-1].node]
            is_alias = isinstance(holder, cst.Assign) and all(
                isinstance(own.target, cst.Name) and tree.name(own.target) for own in holder.targets
            )
            if not is_alias:  # whose uses are followed
                place = self._stuck(
                    chain[-1].node, chain[-1].name, "The module is used as a value. Port its uses by hand."
                )
                place.needs_cuda = False
                yield place
            return
        node, name = leaves[1] if leaves[0].name == "torch.cuda.amp" and leaves[1:] else leaves[0]
        if name.endswith(_PORTABLE):
            return
        new = self._counterpart(name)
        is_replaced = isinstance(tree.parents[node], cst.AssignTarget)
        call = tree.call_of(node)
        is_external = name.endswith(".Event") and call is not None and keyword(call, "external") is not None
        if new is None or is_replaced or is_external:
            yield self._stuck(node, name)
        elif name.endswith(".get_device_properties") and not self._reads_common_properties(node):
            yield self._stuck(node, name, "An NPU has `name` and `total_memory`, and few of the other properties.")
        else:
            if root.name == "torch":
                new = new.replace("torch_npu", tree.text(root.node), 1)
            place = self._moved(node, name, new, tree.replace(node, new))
            place.asks = name.endswith(".is_available")
            yield place

    def _reads_common_properties(self, function: Node) -> bool:
        tree = self._tree
        if (call := tree.call_of(function)) is None:
            return False
        holder, uses = tree.parents[call], [call]
        if isinstance(holder, cst.Assign) and isinstance(target := holder.targets[0].target, cst.Name):
            uses = tree.uses(target)  # type: ignore[assignment]
        return all(last_word(tree.parents.get(use)) in ("name", "total_memory") for use in uses)

    def _profiler_is_portable(self) -> bool:
        """Ascend's profiler writes files, and has no tables to read back."""
        tree = self._tree
        calls = [tree.call_of(own[-1].node) for own in tree.chains if own[-1].name == "torch.profiler.profile"]
        options = {last_word(argument.keyword) for call in calls if call for argument in call.args}
        reads_back = any(last_word(call.func) in ("key_averages", "events") for call in tree.all(cst.Call))
        activities = {own[-1].name.partition(".ProfilerActivity.")[2] for own in tree.chains}
        return options <= _PROFILER_OPTIONS and activities <= {"", "CPU", "CUDA"} and not reads_back

    def _profiler(self, chain: list[Link]) -> Iterator[Place]:
        tree, last = self._tree, chain[-1]
        node, name = next(link for link in chain if not _NAMESPACE.fullmatch(link.name))
        is_activity = last.name == "torch.profiler.ProfilerActivity.CUDA" and isinstance(last.node, cst.Attribute)
        if self._goal.to == "any":
            if is_activity:
                yield self._moved(last.node, last.name, "", tree.replace(last.node, self._helpers["ACTIVITY"]))
        elif new := self._counterpart(name):
            edits = [] if self._is_handled(chain[0]) else tree.replace(node, new)
            if is_activity:
                edits += tree.replace(last.node.attr, "NPU")  # type: ignore[attr-defined]
            if edits:
                yield self._moved(node, name, new, edits)
        elif name == "torch.profiler.profile":
            place = self._moved(node, name, "", [])
            place.severity = "warning"
            place.advice = "`torch_npu.profiler` has other options, and no `key_averages`. Use `trainprobe profile`."
            yield place

    def _other(self, chain: list[Link]) -> Iterator[Place]:
        tree, (node, name), is_npu = self._tree, chain[-1], self._goal.to == "npu"
        call = tree.call_of(node)
        if name.endswith(".Backend.NCCL"):
            new = '"hccl"' if is_npu else self._helpers["BACKEND"]
            is_key = isinstance(tree.parents[node], cst.DictElement | cst.Index | cst.MatchValue)
            edits = tree.replace(node, new) * (not is_key and not tree.enclosing(node, cst.FormattedString))
            yield Place(
                tree.start(node), "error", "nccl-backend", "the back end is `nccl`", "Use `hccl`.", "nccl", edits
            )
        elif name.endswith(".is_nccl_available") and call and isinstance(node, cst.Attribute):
            edits = tree.replace(node.attr, "is_hccl_available" if is_npu else "is_available")
            place = self._moved(node, name, "torch.distributed.is_hccl_available", edits)
            place.asks = True
            yield place
        elif re.search(r"NCCL|is_nccl|\._C\._cud|\.Tensor\.cuda$|\.Module\.cuda$", name):
            yield self._stuck(node, name)
        elif any(link.name == "torch.version.cuda" for link in chain):
            place = self._stuck(node, "torch.version.cuda", "It is None on any other device.")
            place.severity = "warning"
            place.needs_cuda = not isinstance(tree.parents[node], cst.Arg | cst.FormattedStringExpression)
            yield place
        elif call and (pin := keyword(call, "pin_memory")) and last_word(pin) == "True":
            edits = tree.replace(pin, f'{self._helpers["DEVICE"]} != "cpu"')
            if not is_npu and ".data." not in name:  # a loader only warns
                yield pinning_place(tree.start(pin), edits)
