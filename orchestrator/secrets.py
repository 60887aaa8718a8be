"""The one masker: it finds keys, tokens and passwords in text, logs and configs, and puts a label in their place."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

WITHHELD = "ORCHESTRATOR_SECRET_"
"""The start of the variables in which a config's secrets travel to its ranks."""

Label = Callable[[str, Any], str]
"""From a secret's name and value to what stands for it."""

_SHORTEST, _SHORTEST_WITHIN_A_WORD = 4, 8
_LONGEST_HELD_LINE = 4096

# Names are matched in lower case, with their words joined by underscores.
_CERTAIN = re.compile(
    r"(^|_)(api_?key|access_key|private_key|token|secret|password|passwd)($|_key|_access)", re.I
)
_PASSWORD = re.compile(r"(password|passwd|passphrase|_pwd|(^|_)(db|pg|smtp|redis|proxy|ssh)_?pass)$")
_USUAL = re.compile(
    r"(^|_)(pat|credentials?|authorization|dsn|connection_string|webhook(_url)?)$"
    r"|(api|auth|access|hf|secret)(key|token)$"
    r"|(^|_)(openai|anthropic|azure|aws|wandb|hf|auth|account|storage|license|subscription|encryption)_key$"
)
_POSSIBLE = re.compile(r"(^|_)(key|auth|pass|sig|cookie)$")
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|special|stop|start|end|image|video|audio|class"
    r"|placeholder|initializer|trigger|prefix|suffix|per|max|min|num|n|first|last|next)_token$",
    re.I,
)
_NO_VALUE = re.compile(r"|true|false|yes|no|none|null|auto|[01]|\.\.\.|<[^ ]*>|\[[A-Z_]+\]|.*\$\{.*", re.I)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.%-]{12,}", re.ASCII)

_TOKEN = r"(?:hf_|gh[pousr]_|github_pat_|wandb_v1_|sk-|xox\w-|glpat-)(?=[\w-]{0,99}[A-Z\d])[\w-]{30,}|AKIA[A-Z\d]{16}"
_LOGIN = r"(?<=://)[^/\s:@]{0,200}:(?!\d+[/?])[^\s\"']{1,500}(?=@[\w\[])"
_BARE = re.compile(rf"(?P<password>{_LOGIN})|\b(?P<token>{_TOKEN})", re.ASCII)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{3,80})(?:["']?[ ]?[=:][ ]?|["'],[ ](?=["'])|[ ])["']?(?:Bearer[ ]|Basic[ ])?"""
    r"""(?=(?P<value>[^\s"'$`<][^\s"',;&]{0,2000}))""",
    re.ASCII,
)
_HINTS = ("key", "token", "secret", "pass", "pwd", "auth", "credential", "sig=", "_pat")
_BARE_HINTS = ("://", "hf_", "gh", "github_pat_", "wandb_v1_", "sk-", "xox", "glpat-", "AKIA")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"([-+]*[A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_SUSPECT = re.compile(
    r"(?i:(?:token|secret|passw(?:or)?d|key|credentials?|authorization)\w*[\"']?\s*[=:]\s*(?:bearer |basic )?"
    r"|bearer |--(?:token|password|api-key) )(?P<value>\S+)"
    r"|://(?P<login>[^/\s@]+)@"
    r"|(?P<token>\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox\w-|wandb_|AKIA|eyJ)[\w.-]{12,}"
    r"|\b(?=[a-zA-Z]*\d)[a-zA-Z0-9]{32,})"
)


def is_secret_name(name: str) -> bool:
    """Whether the name alone says so, as HF_TOKEN does and EOS_TOKEN does not."""
    return bool(_CERTAIN.search(name)) and not _OF_A_VOCABULARY.search(name)


def is_secret(name: str, value: object) -> bool:
    """For a variable, a config key or a flag. Where the name leaves doubt, the value decides."""
    kind = _kind_of(name)
    if not kind or not isinstance(value, str | int | float) or _NO_VALUE.fullmatch(text := str(value)):
        return False
    if kind == "password":
        return True
    if not isinstance(value, str) or len(text) < _SHORTEST or (text[0] == "/" and os.path.exists(text)):
        return False
    return kind == "usual" or bool(_RANDOM.fullmatch(text))


def has_login(text: str) -> bool:
    return "://" in text and bool(re.search(_LOGIN, text))


def in_environment() -> dict[str, str]:
    """The secrets that this process knows of: each value with its name, the longest first."""
    found = {}
    for name, value in os.environ.items():
        if name.startswith(WITHHELD):
            name = name.removeprefix(WITHHELD)
            found[value] = name
            if name.startswith("password"):  # a URL's login
                found[value.partition(":")[2]] = name
        elif is_secret(name, value):
            found[value] = name
        elif "://" in value and (login := re.search(_LOGIN, value)):
            found[login[0].partition(":")[2]] = "password"
    return {value: found[value] for value in sorted(found, key=len, reverse=True) if len(value) >= _SHORTEST}


def redact(text: str) -> str:
    """`text` without this process's secrets, passwords in URLs, well-known tokens and values of secret names."""
    return _Masker(_named).text(text)


def mask(data: Any, label: Label | None = None) -> Any:
    """A config, or a list of arguments, without its secrets."""
    return _Masker(label or _named).data(data)


def mask_overrides(lines: Sequence[str]) -> tuple[str, ...]:
    """Hydra's backslashes would hide a secret from us, so a line that has one loses them."""
    plain = {line: line.replace("\\", "") for line in lines}
    masked = dict(zip(plain, mask(list(plain.values())), strict=True))
    return tuple(line if masked[line] == plain[line] else masked[line] for line in lines)


def mask_excerpt(text: str) -> str:
    """For a line quoted from any log, where whatever might be a secret can be spared."""

    def starred(found: re.Match[str]) -> str:
        start, end = found.span(found.lastgroup or 0)
        return f"{text[found.start() : start]}***{text[end : found.end()]}"

    return _Masker(lambda *_: "***").text(_SUSPECT.sub(starred, text))


def redact_stream(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """As `redact`. An unfinished line waits for its end, or for an empty chunk, which says that nothing came."""
    # As Latin-1, any bytes are text and can be cut anywhere.
    known = {os.fsencode(value).decode("latin-1"): name for value, name in in_environment().items()}
    masker, held = _Masker(_named, known), ""
    for chunk in chunks:
        held = masker.long_values(held + chunk.decode("latin-1"))
        starts = (size for value in known for size in range(1, len(value)) if held.endswith(value[:size]))
        cut = len(held) - max(starts, default=0)
        line = max(held.rfind("\n", 0, cut), held.rfind("\r", 0, cut)) + 1
        if chunk and cut - line < _LONGEST_HELD_LINE:
            cut = line
        yield masker.text(held[:cut]).encode("latin-1", errors="replace")
        held = held[cut:]
    yield masker.text(held).encode("latin-1", errors="replace")


def _named(name: str, _: object) -> str:
    return f"<{name}>"


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    if _PASSWORD.search(words):
        return "password"
    if is_secret_name(words) or _USUAL.search(words):
        return "usual"
    return "possible" if _POSSIBLE.search(words) else None


def _last_word(name: str) -> str:
    return name.lstrip("+-").rpartition(".")[2]


class _Masker:
    def __init__(self, label: Label, known: Mapping[str, str] | None = None) -> None:
        self._label, self._known = label, in_environment() if known is None else known

    def data(self, data: Any, name: str = "") -> Any:
        if isinstance(data, Mapping):
            return {key: self.data(item, str(key)) for key, item in data.items()}
        if isinstance(data, list | tuple):
            return [self._item(item, before, name) for before, item in zip([None, *data], data, strict=False)]
        if is_secret(name, data):
            return self._label(_last_word(name), data)
        return self.text(data) if isinstance(data, str) else data

    def text(self, text: str) -> str:
        if any(hint in text for hint in _BARE_HINTS):
            text = _BARE.sub(lambda found: self._label(self._name_of(found), found[0]), text)
        text = self.long_values(text)
        for value, name in self._known.items():
            if len(value) < _SHORTEST_WITHIN_A_WORD and value in text:
                alone = rf"(?<![\w/.<-])(?<!<withheld:){re.escape(value)}(?![\w/-]|\.\w)"
                text = self._label(name, value).join(re.split(alone, text))
        lowered = text.lower()
        return self._assigned(text) if any(hint in lowered for hint in _HINTS) else text

    def long_values(self, text: str) -> str:
        for value, name in self._known.items():
            if len(value) >= _SHORTEST_WITHIN_A_WORD and value in text and value not in name:
                text = text.replace(value, self._label(name, value))
        return text

    def _name_of(self, found: re.Match[str]) -> str:
        return self._known.get(found[0]) or str(found.lastgroup)

    def _item(self, item: Any, before: Any, name: str) -> Any:
        """In a command line a value has its name in the flag before it, or before its own `=`."""
        if not isinstance(item, str) or (item.startswith("--") and "=" not in item):
            return self.data(item, name)
        if isinstance(before, str) and _FLAG.fullmatch(before) and is_secret(before, item):
            return self._label(_last_word(before), item)
        if (setting := _SETTING.fullmatch(item)) and is_secret(setting[1], setting[2]):
            return f"{setting[1]}={self._label(_last_word(setting[1]), setting[2])}"
        return self.data(item, name)

    def _assigned(self, text: str) -> str:
        pieces, end = [], 0
        for found in _ASSIGNMENT.finditer(text):
            name, value = found["name"], found["value"]
            if found.start() < end or not is_secret(name, value):
                continue
            # In prose, as in "token: the" or "no password given", only a value that looks like a key is one.
            joint = text[found.end("name") : found.start("value")]
            is_stated = name.startswith("--") or ("=" in joint and _kind_of(name) == "password")
            if is_stated or (joint.strip() and _RANDOM.fullmatch(value)):
                pieces += [text[end : found.start("value")], self._label(_last_word(name), value)]
                end = found.end("value")
        return "".join([*pieces, text[end:]])
