"""Keeping the values of secrets out of what is stored."""

from __future__ import annotations

import functools
import linecache
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

REDACTED = "<redacted>"
MAX_SOURCE_CHARACTERS = 200

_ALWAYS = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|webhook|connection_?string"
    r"|(otlp|http|request)_(\w+_)?headers"
    r"|(api|access|private|account|license|ssh|sign(ing)?|encryption)_?key|(api|auth|access|hub|hf|bearer|session)_?token(?!s|iz)"
)
_LAST_WORDS = {
    "token",
    "key",
    "pass",
    "pwd",
    "pw",
    "auth",
    "ak",
    "sk",
    "pat",
    "dsn",
    "sig",
    "signature",
    "creds",
    "jwt",
    "login",
}
# In training, a token is mostly a piece of text, and a key mostly names a column.
_HARMLESS = re.compile(
    r"(^|_)(eos|bos|pad|padding|unk|sep|cls|mask|eod|eot|image|img|video|audio|start|end|stop|per|special|first|last"
    r"|next|new|max|min|num|n|think|action|decoder|prefix|middle|suffix)_token$"
    r"|(^|_)(json|jsonl|prompt|input|output|label|text|data|image|video|reward|fn|response|answer|question|query"
    r"|metric|sort|column|content|messages?|target|source|tools?|thinking|loss|weight|cache|event|chosen|rejected"
    r"|audio|completion|instruction|conversations?|context|caption|mask|score|monitor|system|role|split)_key$"
    r"|(^|_)(forward|backward|single|first|second|one|two|multi)_pass$|^(old)?pwd$"
)
_NOT_A_SECRET = re.compile(r"(?i)|true|false|none|null|yes|no|on|off|[01]")
_KNOWN_SHAPES = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|A[KS]IA[0-9A-Z]{16}|xox[abprs]-[\w-]{10,}|AIza[\w-]{35}|wandb_v1_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=Basic )[\w+/=]{8,}"
    r"|(?<=/bot)\d+:[\w-]{8,}|(?<=[?&]code=)[\w%=+/-]{20,}|(?<=hc-ping\.com/)[\w-]+"
    r"|(?<=/with/key/)[\w-]+|(?<=ftqq\.com/)\w+|(?<=;[Pp][Ww][Dd]=)[^\s;'\"]+"
)
_USER_IN_URL = re.compile(r"(?<=://)[^\s/'\"]{1,512}(?=@)|(?<=://)[^\s/:@'\"]{1,128}:(?!\d+/)[^\s@'\"]{1,256}(?=@)")
# The group is what comes before the secret. Whoever knows a webhook's path can post to it.
_AFTER_A_LEAD = re.compile(
    r"(https?://(?:[\w.-]{0,99}(?:hook|ntfy)[\w.:-]{0,99}/|(?:[\w.:-]{1,99}/){1,6}?(?:incoming-?)?(?:web)?hooks?\w?/)"
    r"|\b(?:wandb|swanlab) login +(?:--?[\w-]+(?:=\S+)? +){0,4}['\"]?(?![-$])"
    r"|\blogin\(['\"](?=[^'\"]*['\"]\))"
    r"|(?:\bauth ?[=:] ?[(\[]|Auth\(|\blogin\()[^,()\[\]\n]{1,99}, ?(?:['\"]|(?=[^\s,]+\]))"
    r"|\b(?:sshpass|login)\b[^\n;|&]{0,200}? -p ?['\"]?|\bcurl\b[^\n;|&]{0,200}? (?:-u|--user) ?['\"]?[^\s:]{1,99}:)"
    r"[^\s'\"<>,)\]}]+"
)
_NOTIFIES = re.compile(r"(?i)notif|alert|slack|discord|teams|feishu|lark|dingtalk|callback|hook")
_HOLDS_SECRETS = re.compile(
    r"(?i)(?:^|[. ])(?:(?:api|auth|access|hub|hf)[_-]?)?(?:tokens?|keys|auth|creds)(?:\.(.+))?$"
)
_TRACKER = re.compile(r"(?i)(wandb|swanlab|comet|neptune)$")
_SERVICE = re.compile(
    r"(?i)hf|hugging|wandb|git|openai|anthropic|aws|azure|gcp|slack|comet|neptune|swanlab|hub|api|ngc"
)
_QUOTED = r"(?P<quote>\\?['\"])(?P<inside>.{0,4096}?)(?P=quote)"
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,80})(?:\\?['\"]\]?)?"
_BARE = r"[^\s&;,'\"]"  # a value is judged by its start, or text with many `=` and no space would take minutes
_IN_CODE = re.compile(rf"{_NAME}(?:\s*[=:,]\s*[bf]?)(?={_QUOTED})")
_IN_TEXT = re.compile(rf"{_NAME}(?P<joint>\s*[=:]\s*|\s+)(?=(?:{_QUOTED})|(?P<bare>{_BARE}{{1,512}}))")
_REST_OF_BARE = re.compile(f"{_BARE}*")
_FIELD = r"""\\?['"]?\s*[:=]\s*"""
_NAMED = rf"""\b(?:name|key){_FIELD}\\?['"]?(?P<name>[\w.-]{{1,80}})\\?['"]?"""
_VALUED = rf"""\bvalue{_FIELD}(?:{_QUOTED}|(?P<bare>[^\s,}}]+))"""
# The name stands apart from the value: `{name: HF_TOKEN, value: x}`, and `ENV HF_TOKEN x`.
_APART = (
    re.compile(rf"""(?i){_NAMED}[\s,]{{1,200}}\\?['"]?{_VALUED}"""),
    re.compile(rf"""(?i){_VALUED}[\s,]{{1,200}}\\?['"]?{_NAMED}"""),
    re.compile(rf"""\b(?:ENV|%env|setenv|-g?env) +(?P<name>\w{{1,80}}) +(?:{_QUOTED}|(?P<bare>\S+))"""),
    # An option's default, a name with a type, and a value on the lines below its name.
    re.compile(rf"""['"]--(?P<name>[\w.-]{{1,80}})['"][^()]{{0,200}}?\bdefault ?= ?{_QUOTED}"""),
    re.compile(rf"""{_NAME}: ?[\w\[\]| ]{{1,40}}= ?{_QUOTED}"""),
    re.compile(rf"""(?s){_NAME} ?= ?(?P<quote>"{{3}}|'{{3}})(?P<inside>.{{0,4096}}?)(?P=quote)"""),
    re.compile(rf"""{_NAME}: [|>][-+]?(?P<quote>)\r?\n(?P<indent> +)(?P<inside>.*(?:\n(?P=indent).*)*)"""),
)
_INLINE_GROUP = re.compile(r"""(?<![\w.-])([\w.-]{1,80})['"]?\s*[:=]\s*(?:dict\(|\{)([^{}()]{1,4096})""")
_STRING_OR_COMMENT = re.compile(r"""(['"]).{0,4096}?\1|#.*""")
_SHORTEST_LEARNT = 6  # a shorter one would be found inside ordinary values


@functools.lru_cache(maxsize=4096)
def _secrecy(name: str, is_variable: bool) -> str:
    """ "certain", "likely" or ""."""
    plain = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    if _ALWAYS.search(plain):
        return "certain"
    plain = re.sub(r"(_?\d|_b64|_base64|_value|_str)+$", "", plain[-200:])
    if _HARMLESS.search(plain):
        return ""
    is_named_so = plain.rpartition("_")[2] in _LAST_WORDS or plain.endswith("token")
    return "likely" if is_named_so or (is_variable and re.search(r"(^|_)(token|key)(s$|_)", plain)) else ""


def is_secret(name: str, value: object, *, is_variable: bool = False) -> bool:
    secrecy = _secrecy(name, is_variable) or ("likely" if _is_among_secrets(name, str(value)) else "")
    if not secrecy or _NOT_A_SECRET.fullmatch(str(value)):
        return False
    if secrecy == "likely" and re.search(r"[._]key$", name) and not _SERVICE.search(name):
        return not re.fullmatch(r"[a-z_]{1,20}|\d{1,5}", str(value))  # a plain word names a column
    # A small or round number counts tokens, or is one's id.
    return secrecy == "certain" or not re.fullmatch(r"-?\d{1,5}(\.\d+)?|\d{1,9}000", str(value))


def _is_among_secrets(name: str, value: str) -> bool:
    """As under `tokens:` or `api_keys:`, which may also list a vocabulary's tokens or a table's columns."""
    if _TRACKER.search(name) and _looks_random(value):  # as in `--use_wandb KEY`
        return True
    if not (group := _HOLDS_SECRETS.search(name[-200:])):
        return False
    is_a_word = re.fullmatch(r"[a-z_]*|[<\[].*|[./~].*|[\d._]+[a-zA-Z]?|.{,5}", value)
    return value[:1] not in "{[(" and (bool(_SERVICE.search(group[1] or name)) or not is_a_word)


def _looks_random(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[a-zA-Z])(?!/)(?=.*[a-zA-Z0-9]{16})[\w+/=-]{20,512}", value[:513]))


_source_lines: dict[tuple[str, frozenset[str]], str] = {}  # by the line, and the secrets that are known


class Redactor:
    """Knows a secret by its name or its shape, and then also wherever else its value turns up."""

    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        self._values: set[str] = set()
        for name, value in list(variables.items()):
            self.learn(name, value)

    def learn(self, name: str, value: str) -> None:
        # A path, or a plain word, names a secret's file or kind, and may rightly stand elsewhere.
        is_distinct = len(value) >= _SHORTEST_LEARNT and not re.fullmatch(r"[a-z_]{,10}|/[\w./-]*", value)
        if is_distinct and is_secret(name, value) and len(self._values) < 1000:
            self._values.add(value)

    def text(self, text: str) -> str:
        return self._redact(text, _IN_TEXT)

    def code(self, line: str) -> str:
        """In Python, only a string literal is a secret: `key=k` is not."""
        return self._redact(_STRING_OR_COMMENT.sub(lambda found: self.text(found[0]), line), _IN_CODE)

    def source_line(self, file: str, line: int) -> str:
        """Every recorded step asks for the same ones."""
        key = linecache.getline(file, line).strip(), frozenset(self._values)
        if (text := _source_lines.get(key)) is None:
            text = _source_lines[key] = self.code(key[0])[:MAX_SOURCE_CHARACTERS]
        return text

    def value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            # As in `["--api-key", "x"]` and `[HF_TOKEN, x]`.
            labels = ["", *(item if re.fullmatch(r"--[\w.-]+|[A-Z\d_]+", str(item)) else "" for item in value)]
            is_labelled = [
                is_secret(str(label), item) and str(item)[:2] != "--"
                for label, item in zip(labels, value, strict=False)
            ]
            return [
                REDACTED if hidden else self.value(name, item) for hidden, item in zip(is_labelled, value, strict=True)
            ]
        if is_secret(name, value):
            return REDACTED
        if isinstance(value, str) and _NOTIFIES.search(name):
            value = re.sub(r"^(https?://[^/]+/).+", rf"\1{REDACTED}", value)
        return self.text(value) if isinstance(value, str) else value

    def variable(self, name: str, value: str) -> str:
        return (
            REDACTED
            if is_secret(name, value, is_variable=True) or _looks_random(value)
            else str(self.value(name, value))
        )

    def command(self, words: Sequence[str]) -> list[str]:
        return [
            self.value(before if before[:1] == "-" and "=" not in before and word[:2] != "--" else "", word)
            if not (is_secret(*word.partition("=")[::2]) and " " not in word.partition("=")[0])
            else f"{word.partition('=')[0]}={REDACTED}"
            for before, word in zip(["", *words], words, strict=False)
        ]

    def _redact(self, text: str, assignments: re.Pattern[str]) -> str:
        for value in sorted((value for value in self._values if value in text), key=len, reverse=True):
            text = text.replace(value, REDACTED)
        text = _USER_IN_URL.sub(REDACTED, _KNOWN_SHAPES.sub(REDACTED, text))
        text = _AFTER_A_LEAD.sub(rf"\1{REDACTED}", text)
        text = _INLINE_GROUP.sub(lambda group: _without_entries(group, assignments), text)
        for pattern in _APART:
            text = _without_values(text, pattern)
        return _without_values(text, assignments)


def _without_entries(group: re.Match[str], assignments: re.Pattern[str]) -> str:
    opening = group[0].removesuffix(group[2])
    return opening + _without_values(group[2], assignments, f"{group[1]}.")


def _without_values(text: str, pattern: re.Pattern[str], parent: str = "") -> str:
    kept, done = [], 0
    for match in pattern.finditer(text):
        group = "inside" if match["quote"] is not None else "bare"
        is_pair = (match.groupdict().get("joint") or "=").strip() or match["name"].startswith("-")
        if is_pair and match.start(group) >= done and is_secret(parent + match["name"], match[group]):
            kept += [text[done : match.start(group)], REDACTED]
            rest = _REST_OF_BARE.match(text, match.end(group)) if group == "bare" and pattern is _IN_TEXT else None
            done = rest.end() if rest else match.end(group)
    return "".join(kept) + text[done:]
