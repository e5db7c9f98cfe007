"""Reading the files that a command line or a config names. One that cannot be read is reported, never passed over."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings import hydra
from trainprobe.formats.settings.arguments import PROGRAM, argument_settings, plain_name
from trainprobe.formats.settings.text import locate, read_text
from trainprobe.store.config import Setting, unread

MAX_FILES = 500
MAX_NESTING = 16
MAX_SETTINGS = 200_000
_ALWAYS_A_CONFIG = re.compile(r"(?i).\.(ya?ml|toml|ini|cfg|gin|jsonnet|libsonnet|hocon)$")
_SAYS_CONFIG = re.compile(r"(?i)conf|cfg|deepspeed|yaml|recipe|param|setting|^ds(\b|_)|zero_?\d|(^|_)(args|opts?)\b")
_SAYS_DATA = re.compile(
    r"(?i)data|train|val|eval|test|dev|vocab|token|merge|manifest|ann|index|prompt|label|input|caption|question|meta"
    r"|corpus|sample|class|map|stat|result|metric|log|out|pred|trace|cache|list|split|rank_?table|key"
)
_LARGEST_UNNAMED = 64 << 10
_IS_THE_CONFIG = re.compile(
    r"(^|[.: ])((\w+_)?(config|cfg|args|yaml|env|gin|flag)_?files?|config|cfg|config_path|recipe|deepspeed(_config)?"
    r"|ds_config|runtime_env)$"
)
_INHERITS = re.compile(r"(^|\.)_*(base|bases|extends?|includes?|inherits?|imports?|parent|defaults?)(_\w+)?_*$")
_WRITTEN = re.compile(r"(^|[_.])(out|output|save|dump|log|export|results?)(_(file|path|to|config|yaml|json))*$")
_PRIVATE = re.compile(r"(?i)secret|credential|kubeconfig|service_?account|^kernel-.*\.json$")  # the last is Jupyter's
_A_TEST = re.compile(r"(^|/)test_[^/]*$")  # as pytest is given
_HYDRA_OPTIONS = {"config-name": "name", "cn": "name", "config-path": "path", "cp": "path", "config-dir": "dir"}


@dataclasses.dataclass
class Command:
    settings: list[Setting]
    program: str  # as it is spelled: a path or a module
    folders: list[str]  # the one that it runs in, and then the script's own
    prefix: str = ""
    has_arguments: bool = True  # beyond the launcher's


class Follower:
    """`given` are the files that the user names. `written` are those of a script, true if their text is known."""

    def __init__(
        self,
        given: Collection[str] = (),
        written: dict[str, bool] | None = None,
        open_commands: Callable[[list[Setting], str], tuple[list[Setting], list[Command]]] = lambda own, _: (own, []),
    ) -> None:
        self._open_commands = open_commands
        self._given = {os.path.basename(path) for path in given}
        self._written = written or {}
        self._changed = {os.path.basename(path) for path, is_known in self._written.items() if not is_known}
        self._seen: set[str] = set()
        self._unread: dict[str, Setting] = {}
        self._files = self._settings = 0

    @property
    def unread(self) -> list[Setting]:
        return list(self._unread.values())

    def has_read(self, path: str) -> bool:
        return os.path.realpath(path) in self._seen

    def command(self, command: Command) -> list[Setting]:
        """What the command's files add to its own settings."""
        found = self._hydra_command(command)
        slots = list(_slots(command))
        named = [s for s in [*command.settings, *(found or ())] if found is None or s.name not in _HYDRA_OPTIONS]
        found = [dataclasses.replace(setting, name=command.prefix + setting.name) for setting in found or ()]
        return found + slots + self.named_by(named, command.folders)

    def file(self, path: str, folders: Sequence[str], depth: int = 0) -> list[Setting]:
        """With all that it names. Raises TrainprobeError if the file itself cannot be read."""
        settings, here = self._read(path), os.path.dirname(os.path.abspath(path))
        if hydra.has_defaults(settings):
            roots = [here, *self._search_path(settings, [*folders, here])]
            # A file of a group names others from the root, which is above it.
            roots += [os.path.normpath(os.path.join(here, up)) for up in ("..", "../..", "../../..")]
            settings = self._compose(path, roots, {})
        settings, commands = self._open_commands(settings, path)
        settings += [setting for command in commands for setting in self.command(command)]
        return settings + self.named_by(settings, [*folders, here], depth + 1)

    def named_by(self, settings: Sequence[Setting], folders: Sequence[str], depth: int = 0) -> list[Setting]:
        found = self._registered_data(settings, folders)
        for setting in settings:
            is_inherited = depth > 0 and bool(_INHERITS.search(plain_name(setting.name)))
            for name in self._names_in(setting):
                more = self._follow(name, setting, folders[::-1] if is_inherited else folders, depth)
                replaced = {own.name for own in settings} if is_inherited else set()
                found += [one for one in more if one.name not in replaced or _INHERITS.search(one.name)]
        return found

    def _registered_data(self, settings: Sequence[Setting], folders: Sequence[str]) -> list[Setting]:
        """In LLaMA-Factory a data set's name is a key of a table, which says what it stands for."""
        given = {setting.name: str(setting.value) for setting in settings if "dataset" in setting.name}
        names = tuple(f"{name}." for name in re.findall(r"[\w.-]+", given.get("dataset", "")))
        table = os.path.join(given.get("dataset_dir", "data"), "dataset_info.json")
        if not names or (path := locate(table, folders[:1])) is None:
            return []
        try:
            return [setting for setting in self._read(path) if setting.name.startswith(names)]
        except TrainprobeError as error:
            return self._report(table, str(error))

    def _names_in(self, setting: Setting) -> list[str]:
        name = plain_name(setting.name)
        values = setting.value if isinstance(setting.value, list) else [setting.value]
        texts = [value for value in values if isinstance(value, str)]
        if _WRITTEN.search(name) or _PRIVATE.search(name) or setting.name == PROGRAM:
            return []
        is_config = (
            _SAYS_CONFIG.search(name.rpartition(".")[2]) or _INHERITS.search(name) or name.startswith("argument ")
        )
        names = []
        for text in texts:
            is_one_path = "=" not in text and len(text) < 1000 and (setting.unresolved or os.path.isfile(text))
            for word in [text] if is_one_path else re.findall(r"(?:\$\{[^{}\s]*\}|[^\s,=\[\]'\"])+", text):
                word = re.sub(r"(?<=\.py):.*", "", word)  # ml_collections passes an argument so
                kind = os.path.splitext(word)[1].lower()
                if (
                    _ALWAYS_A_CONFIG.search(word)
                    or (kind == ".json" and (is_config or _may_be_a_config(name, word)))
                    or (kind == ".py" and is_config and not _A_TEST.search(word))
                    or (word == text and re.fullmatch(r"@[\w./-]+", word))
                ):
                    names.append(word)
        if not names and _IS_THE_CONFIG.search(name) and not setting.file.endswith(".py"):
            names = [text for text in texts if not re.fullmatch(r"(?i)|none|null|true|false|\d+|\s*\{.*", text)]
            names = [text for text in names if setting.unresolved or not re.search(r"[\s(]|^\$\{[\w.]+\}$", text)]
        return [name for name in names if not _PRIVATE.search(os.path.basename(name))]

    def _follow(self, name: str, setting: Setting, folders: Sequence[str], depth: int) -> list[Setting]:
        spelled = name.removeprefix("@")
        if os.path.basename(spelled) in self._changed:  # what is on disk now may be stale
            reason = "the script writes it as it runs"
            self._unread[name] = unread(f"file {name}", reason, setting.file, setting.line)
            return []
        if os.path.normpath(spelled) in self._written:
            return []
        is_bare = "." not in os.path.basename(spelled)
        spellings = [spelled + end for end in ("", *(".yaml", ".yml", ".toml", ".json", ".py") * is_bare)]
        paths = (locate(spelling, folders) for spelling in [*spellings, spelled.replace(".", "/") + ".py"])
        path = next((path for path in paths if path and os.path.isfile(path)), None)
        if path is None:
            return self._report(name, setting.unresolved or "it was not found", setting)
        if self.has_read(path) or _is_data(path, setting):
            return []
        if depth > MAX_NESTING:
            return self._report(name, f"files name each other more than {MAX_NESTING} deep", setting)
        try:
            if name.startswith("@") or plain_name(setting.name) == "flagfile":
                return self._arguments_in(path, folders, depth)
            return self.file(path, folders[:1] if folders[0] == os.getcwd() else [os.getcwd(), folders[0]], depth)
        except TrainprobeError as error:
            self._unread[name] = unread(f"file {name}", str(error), setting.file, setting.line)
            return []

    def _report(self, name: str, reason: str, by: Setting | None = None) -> list[Setting]:
        base = os.path.basename(name)
        if not any(base in (given, os.path.splitext(given)[0]) for given in self._given):
            self._unread.setdefault(name, unread(f"file {name}", reason, *((by.file, by.line) if by else ())))
        return []

    def _read(self, path: str) -> list[Setting]:
        from trainprobe.formats.settings.documents import document_settings  # YAML is slow to import

        self._count(path)
        settings = document_settings(read_text(path), path)
        self._settings += len(settings)
        return settings

    def _count(self, path: str) -> None:
        self._seen.add(os.path.realpath(path))
        self._files += 1
        if self._files > MAX_FILES or self._settings > MAX_SETTINGS:
            limits = f"{MAX_FILES} files and {MAX_SETTINGS:,} settings"
            raise TrainprobeError(f"{path} is past the limit of {limits}; pass the files that hold the settings")

    def _arguments_in(self, path: str, folders: Sequence[str], depth: int) -> list[Setting]:
        self._count(path)
        try:
            words = shlex.split(read_text(path), comments=True)
        except ValueError as error:
            raise TrainprobeError(f"{path} cannot be parsed ({error}); correct it there") from error
        settings = [dataclasses.replace(s, file=os.path.basename(path)) for s in argument_settings([".py", *words])[1:]]
        return settings + self.named_by(settings, folders, depth + 1)

    def _compose(self, path: str, roots: Sequence[str], overrides: dict[str, str]) -> list[Setting]:
        def read(path: str) -> list[Setting]:
            try:
                return self._read(path)
            except TrainprobeError as error:
                self._unread[path] = unread(f"file {os.path.basename(path)}", str(error))
                return []

        def missing(name: str) -> None:
            self._report(name, "a Hydra defaults list names it, and it was not found")

        try:
            return hydra.Composition(roots, overrides, read, missing).compose(path)
        except RecursionError:
            return self._report(f"{path}'s defaults", "they nest too deeply")

    def _search_path(self, settings: Sequence[Setting], folders: Sequence[str]) -> Iterator[str]:
        for setting in (setting for setting in settings if setting.name == "hydra.searchpath"):
            for scheme, place in re.findall(r"(file|pkg)://([^\s,'\"\]]+)", str(setting.value)):
                if found := locate(place.replace(".", "/") if scheme == "pkg" else place, folders):
                    yield found

    def _hydra_command(self, command: Command) -> list[Setting] | None:
        """None if the program is not known to use Hydra."""
        program = _program_file(command)
        declared = hydra.main_config(program) if program else None
        options = {_HYDRA_OPTIONS[s.name]: str(s.value) for s in command.settings if s.name in _HYDRA_OPTIONS}
        if not (name := options.get("name") or (declared or {}).get("config_name")):
            return None
        folder = options.get("path") or (declared or {}).get("config_path") or "."
        beside = [os.path.dirname(program)] if program else []
        places = [locate(folder, [*beside, *command.folders]), locate(options.get("dir", folder), command.folders)]
        roots = [place for place in places if place]
        if (path := hydra.find_config(name, roots)) is None:
            return self._report(os.path.normpath(os.path.join(folder, name)), "this Hydra config was not found")
        try:
            roots += self._search_path([*self._read(path), *command.settings], command.folders)
        except TrainprobeError as error:
            return self._report(os.path.join(folder, name), str(error))
        return self._compose(path, roots, {setting.name: str(setting.value) for setting in command.settings})


def _slots(command: Command) -> Iterator[Setting]:
    """A host file's names may differ; its numbers of devices may not."""
    for setting in (setting for setting in command.settings if plain_name(setting.name) == "hostfile"):
        if (path := locate(str(setting.value), command.folders)) and os.path.isfile(path):
            with contextlib.suppress(TrainprobeError):
                slots = re.findall(r"(?m)^[^#\n]*\bslots=(\d+)", read_text(path))
                yield Setting(f"{command.prefix}hostfile.slots", slots, file=os.path.basename(path))


def _may_be_a_config(name: str, path: str) -> bool:
    return bool(_SAYS_CONFIG.search(os.path.basename(path)) or not _SAYS_DATA.search(name))


def _is_data(path: str, by: Setting) -> bool:
    """JSON that nothing calls a config, and that is large or a list. Training text must not enter a pack."""
    names = f"{by.name.rpartition('.')[2]} {os.path.basename(path)}"
    if not path.lower().endswith(".json") or _SAYS_CONFIG.search(names):
        return False
    try:
        text = read_text(path).strip()
    except TrainprobeError:
        return os.path.getsize(path) > _LARGEST_UNNAMED
    return len(text) > _LARGEST_UNNAMED or text.startswith("[") or "}\n{" in text


def _program_file(command: Command) -> str | None:
    """A module is looked for as a file: importing its package would run it."""
    if command.program.endswith(".py"):
        return locate(command.program, command.folders)
    names = [command.program.replace(".", "/") + end for end in (".py", "/__main__.py")]
    found = [locate(name, command.folders) for name in names]
    found += [os.path.join(folder, name) for folder in sys.path for name in names]
    return next((path for path in found if path and os.path.isfile(path)), None)
