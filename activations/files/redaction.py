"""Take keys, tokens and passwords out of whatever is shown or stored.

An endpoint's key, and a password or a key in its URL, are sent to its server and appear nowhere else. Where the server
quotes one, the transcript, stored reply, warning or error has `[redacted]`. A key that is a plain word or shorter than
8 characters, such as `EMPTY`, stays in the text of a reply, which may use that word in its own right. Records, reports
and the command line's messages also lose Hugging Face tokens, credentials in URLs, and the values of environment
variables whose names end in `KEY`, `TOKEN`, `SECRET` or `PASSWORD`.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MARK = "[redacted]"
SECRET_NAME = re.compile(r"(?:key|token|secret|password|passwd|pwd|credentials?|auth|signature|sig|code)$", re.I)
_PIECE = 12  # so many of a secret's characters in a row are a quotation of it, as in a message that was cut short
_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$")
_FIELD = re.compile(r"(?:api|access|auth|hf|hub)[-_]?(?:key|token)$|^(?:password|secret|authorization)$", re.I)
_USERINFO = re.compile(r"(?<=://)[^\s/?#]+(?=@)")
_PARAMETER = re.compile(r"(?P<name>[?&][\w.-]+)=[^\s&#'\"]+")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def is_distinctive(secret: str) -> bool:
    """A local server's key is often a word, such as "EMPTY" or "anything", which a reply may use in its own right."""
    return len(secret) >= 16 or (len(secret) >= 8 and not secret.isalpha())


def without(text: str, secrets: Iterable[str]) -> str:
    """The text, with MARK for each of these secrets and for any long piece of one."""
    spans = [span for secret in secrets if secret for span in _quotations(text, secret)]
    parts: list[str] = []
    reached = 0
    for start, end in sorted(spans):
        if start > reached or not parts:
            parts += [text[reached:start], MARK]
        reached = max(reached, end)
    return "".join([*parts, text[reached:]])


def _quotations(text: str, secret: str) -> Iterator[tuple[int, int]]:
    """Where the text quotes a secret. One that may be an ordinary word counts only whole, and as a word by itself."""
    if is_distinctive(secret):
        pieces = {secret[start : start + _PIECE] for start in range(max(1, len(secret) - _PIECE + 1))}
        patterns = [re.escape(piece) for piece in pieces if piece in text]
    else:
        patterns = [rf"(?<!\w){re.escape(secret)}(?!\w)"]
    for pattern in patterns:
        yield from (match.span() for match in re.finditer(pattern, text))


def redacted(value: Any) -> Any:
    """A message or a record, without the environment's secrets, a hub's token, or the credentials in a URL."""
    if isinstance(value, Mapping):
        return {name: MARK if _is_secret(name, entry) else redacted(entry) for name, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redacted, value))
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _VARIABLE.search(name) and is_distinctive(secret.strip()) and not secret.startswith(("/", "~")):
            value = value.replace(secret.strip(), MARK)
    value = _PARAMETER.sub(_redacted_parameter, value)
    return _HUB_TOKEN.sub(MARK, _USERINFO.sub(MARK, value))


def _redacted_parameter(parameter: re.Match[str]) -> str:
    name = parameter["name"]
    return f"{name}={MARK}" if SECRET_NAME.search(name) else parameter[0]


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, str) and _FIELD.search(name) is not None
