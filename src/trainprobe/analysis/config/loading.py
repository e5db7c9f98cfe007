"""Opening what `-c` takes: a pack, one of msprobe's packs, or a run."""

from __future__ import annotations

import dataclasses
import json
import os
import re

from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.store import config, pack
from trainprobe.store.config import Config
from trainprobe.store.config_tokens import concealed
from trainprobe.store.folder import open_folder
from trainprobe.store.run.manifest import damaged, read_json
from trainprobe.store.run.reader import Run, open_run


@dataclasses.dataclass
class Loaded:
    ranks: dict[int, Config]
    members: dict[str, bytes]  # what is unpacked beside the result


def load(location: str) -> Loaded:
    """The settings in the pack or the run at `location`, a path or a URL."""
    is_remote = "://" in location
    if os.path.isdir(location) or (is_remote and not location.lower().endswith(".zip")):
        loaded = load_run(open_run(location))
        if not loaded.ranks:
            raise TrainprobeError(f"{location} holds no {config.IN_RUN}; record the run again")
        return loaded
    if not (is_remote or os.path.exists(location)):
        raise TrainprobeError(f"{location} does not exist; name a pack from `trainprobe config_check -d`, or a run")
    pack.check_name(location)
    folder, name = os.path.split(location)
    with os_errors(f"cannot read {location}", "copy it again"):
        if not is_remote and (not os.path.isfile(location) or os.path.getsize(location) > pack.MAX_UNPACKED):
            raise OSError(f"it is not a file of up to {pack.MAX_UNPACKED >> 30} GiB")
        members = pack.read_members(open_folder(folder or ".").read(name), location)
    # Unpacking a pack and zipping its folder again is how people edit one.
    tops = {os.path.dirname(name) for name in members if os.path.basename(name) in (pack.MANIFEST, "env")}
    if len(tops) == 1 and (top := tops.pop()):
        members = {name.removeprefix(f"{top}/"): data for name, data in members.items() if name.startswith(f"{top}/")}
    try:
        return _load_members(members, location)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise TrainprobeError(f"{location} is damaged ({str(error)[:120]}); copy or collect it again") from error


def _load_members(members: dict[str, bytes], location: str) -> Loaded:
    if pack.MANIFEST not in members and members.keys() & {"env", "pip"}:
        from trainprobe.analysis.config.msprobe_pack import read_msprobe_pack

        return Loaded(read_msprobe_pack(members), members)
    manifest = json.loads(members.get(pack.MANIFEST, b"{}"))
    if manifest.get("format") != pack.FORMAT:
        raise TrainprobeError(f"{location} is not a configuration pack; make one with `trainprobe config_check -d`")
    if manifest["version"] > config.VERSION:
        raise TrainprobeError(
            f"{location} has format version {manifest['version']}, and this trainprobe reads up to "
            f"{config.VERSION}; upgrade trainprobe"
        )
    found = [match for name in members if (match := re.fullmatch(pack.RANK_MEMBER, name))]
    if not found:
        raise ValueError("it holds no rank")
    return Loaded({int(match[1]): concealed(config.decode(members[match[0]])) for match in found}, members)


def load_run(run: Run) -> Loaded:
    loaded = Loaded({}, {})
    for rank, worker in run.workers.items():
        try:
            if config.IN_RUN in worker.folder.names():
                content = read_json(worker.folder, config.IN_RUN, config.MAX_BYTES)
                data = loaded.members[f"rank{rank}.json"] = json.dumps(content, indent=1).encode()
                loaded.ranks[rank] = concealed(config.decode(data))
        except (OSError, ValueError) as error:
            raise damaged(worker.folder, config.IN_RUN, error) from error
    if run.manifest.get("ranks") is not None:  # the other ranks were left out on purpose
        for found in loaded.ranks.values():
            found.world_size = 0
    return loaded
