"""Keeps the credentials in --env-kwargs out of whatever is made to be shared. A run's own folder keeps them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .protocols import Refusal

HIDDEN = "<hidden>"
SHORTEST_ECHO = 4  # a shorter secret would match innocent text

# These match the end of a name, written as words_with_underscores. So `token_limit` and `tokenizer` are ordinary.
PASSWORD = re.compile(r"(password|passwd|passphrase|passcode|(^|_)(pass|pwd|pw))$")
CREDENTIAL = re.compile(
    r"(secrets?|token|credentials?|authorization|(^|_)(o?auth|creds|cookie|bearer|jwt|signature|sig|webhook(_url)?)"
    r"|(api|access|account|app|auth|client|encryption|licen[cs]e|master|private|secret|signing|subscription)_?keys?"
    r"|(api|access|auth)_?tokens)$"
)
VOCABULARY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|stop|end)_token$")  # a language model's
RANDOM_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]*[A-Za-z\d]{16}[\w+/=-]*")  # unlike the key of a dict

# In each of these, the group `secret` is what gets hidden.
IN_TEXT = [
    re.compile(r"://[^\s/:@]*:(?!\d+[/?])(?P<secret>[^\s@]+(@[^\s@?,;]+)*)@"),  # scheme://user:password@host
    re.compile(r"https?://(?P<secret>[^\s/:@]+)@"),  # https://token@host
    re.compile(r"^[\w.-]+:(?P<secret>[^\s/]+)@(tcp\(|[\w.-]+[:/])"),  # user:password@host:port
    re.compile(r"\b(Bearer|Authorization: *\w+) +(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(r"(hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<secret>[\w/-]+)"),
    re.compile(r"\b(?P<secret>(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-)[\w-]*[A-Za-z\d]{20}[\w-]*)"),
    re.compile(r"\b(?P<secret>AKIA[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"),
    re.compile(r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*)", re.DOTALL),
]
# name=value, as in a URL's query, a connection string or a command line.
ASSIGNMENT = re.compile(r"""(?<![\w-])(?P<name>[\w-]+) *= *(?=(?P<secret>"[^"]*"|'[^']*'|\{[^}]*\}|[^\s;&"']+))""")
# "name": "value", as where an error or a command quotes the keywords.
QUOTED = re.compile(r"""(["'])(?P<name>[\w-]+)\1: *(["'])(?P<secret>(\\.|[^\\])*?)\3""")


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of a run's settings, or of any data or text, with HIDDEN for each credential. `name` is the value's own.

    Text that is JSON, as --env-kwargs is, is looked into. What holds no credential stays exactly as it is.
    """
    if is_secret(name, value):
        return HIDDEN
    if isinstance(value, dict):
        return {key: without_secrets(x, str(key)) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        items = [without_secrets(x, flag) for flag, x in after_flags(value)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    if (data := as_data(value)) is not None:
        hidden = without_secrets(data)
        return value if json.dumps(hidden) == json.dumps(data) else json.dumps(hidden)
    flag, _, given = value.partition("=")
    if flag.startswith("--") and as_data(given) is not None:
        return f"{flag}={without_secrets(given, flag)}"
    for secret in reversed(spans_in(value)):
        value = value[: secret.start] + HIDDEN + value[secret.stop :]
    return value


def without_echoes(text: str, settings: Any) -> str:
    """For text that may quote the credentials in these settings, such as a task's error."""
    for secret in sorted(secrets_in(settings), key=len, reverse=True):
        if len(secret) >= SHORTEST_ECHO:
            text = text.replace(secret, HIDDEN)
    return str(without_secrets(text))


def refuse_hidden(refusal: Refusal, env_kwargs: str) -> None:
    """Keywords that come from something shared would otherwise reach the task with HIDDEN for a password."""
    if HIDDEN in env_kwargs:
        raise refusal(f"--env-kwargs {env_kwargs} lacks a credential: give the flag, with yours in place of {HIDDEN}")


def secrets_in(value: Any, name: str = "", is_inside_one: bool = False) -> Iterator[str]:
    is_inside_one = is_inside_one or is_secret(name, value)
    if isinstance(value, (dict, list, tuple)):
        for key, x in value.items() if isinstance(value, dict) else after_flags(value):
            yield from secrets_in(x, str(key), is_inside_one)
    elif is_inside_one:
        yield str(value)
    elif isinstance(value, str) and (data := as_data(value)) is not None:
        yield from secrets_in(data)
    elif isinstance(value, str):
        yield from (value[secret] for secret in spans_in(value))


def is_secret(name: str, value: Any) -> bool:
    """Only a password can be a number: {"token": 3} is a game's."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().rstrip("_0123456789")
    if not value or isinstance(value, bool):
        return False
    if PASSWORD.search(name) and (isinstance(value, str) or "passw" in name):
        return True
    if CREDENTIAL.search(name) and not VOCABULARY.search(name):
        return holds_text(value)
    return name.endswith("key") and isinstance(value, str) and bool(RANDOM_KEY.fullmatch(value))


def holds_text(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def after_flags(items: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Each item, with the flag before it if there is one, as in ["--token", "abc"]."""
    for before, item in zip([None, *items], items):
        is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
        yield str(before) if is_flag else "", item


def as_data(text: str) -> Any:
    """None unless the text is a JSON object or array."""
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith(("{", "[")):
            return json.loads(text)
    return None


def spans_in(text: str) -> list[slice]:
    """Where the credentials are, in order, with those that overlap joined."""
    matches = [match for pattern in IN_TEXT for match in pattern.finditer(text)]
    named = [*ASSIGNMENT.finditer(text), *QUOTED.finditer(text)]
    matches += [match for match in named if is_secret(match["name"], match["secret"])]
    spans: list[slice] = []
    for start, stop in sorted(match.span("secret") for match in matches):
        if spans and start <= spans[-1].stop:
            spans[-1] = slice(spans[-1].start, max(stop, spans[-1].stop))
        else:
            spans.append(slice(start, stop))
    return spans
