"""Where an endpoint is and what lets a request in, with the part that may be shown kept apart from the secrets."""

import base64
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from vestige.activations.files.redaction import SECRET_NAME, is_distinctive, without

_LONG_VALUE = 24  # characters, from which a query's value is taken for a secret under any name


@dataclass(frozen=True)
class Address:
    """`url` has no user, password or query, so it may be shown."""

    url: str
    query: dict[str, str] = field(repr=False)
    authorization: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, base_url: str, key: str | None) -> "Address":
        """No message here quotes the URL: in a malformed one, nothing shows which part is the password."""
        if not _is_well_formed(base_url):
            raise ValueError(
                "an endpoint's URL must look like http://host:8000/v1, with any / ? or # in a password percent-encoded"
            )
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the endpoint's key has a character that no HTTP header can hold: copy it again")
        parts = urlsplit(base_url.strip())
        query = dict(parse_qsl(parts.query, keep_blank_values=True))
        secrets = [key, *(text for name, text in query.items() if SECRET_NAME.search(name) or len(text) >= _LONG_VALUE)]
        # Left to itself, the client would send OPENAI_API_KEY to whatever server this is.
        authorization = f"Bearer {key or 'none'}"
        if parts.username or parts.password:
            user = unquote(parts.username or "")
            password = unquote(parts.password or "")
            encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
            authorization = f"Basic {encoded}"
            secrets += [user, password, encoded]
        spellings = tuple({spelt for secret in secrets if secret for spelt in (secret, quote(secret, safe=""))})
        url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return cls(url, query, authorization, spellings)

    def __str__(self) -> str:
        return self.clean_reply(self.url)

    def clean_error(self, text: str) -> str:
        return without(text, self.secrets)

    def clean_reply(self, text: str) -> str:
        """A reply is a measurement, so a key that is a common word stays in it."""
        return without(text, filter(is_distinctive, self.secrets))


def _is_well_formed(url: str) -> bool:
    try:
        parts = urlsplit(url.strip())
        _ = parts.port
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
