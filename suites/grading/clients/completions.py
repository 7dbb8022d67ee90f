"""One chat completion from an OpenAI-compatible server: what is sent, what came back, and whether it is whole."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vestige.suites.grading.clients.address import Address
from vestige.suites.grading.replies import still_thinking

REASONING_TOKENS = 8192  # added to the limit of a model whose reasoning counts against it
# What is done for a server that refuses a parameter, or for a model that reasons past its limit.
CHANGES = {
    "max_tokens": f"it refuses `max_tokens`, so it got `max_completion_tokens`, with {REASONING_TOKENS} more to reason",
    "temperature": "it refuses `temperature`, so its replies are sampled at its own and may differ between runs",
    "seed": "it refuses `seed`, so its replies may differ between runs",
    "room": f"its reasoning used up the limit, so it was asked again with {REASONING_TOKENS} more tokens",
}
_PARAMETERS = ("max_tokens", "temperature", "seed")
_TOO_LONG = re.compile(r"too (?:large|long)|context (?:length|window)", re.IGNORECASE)
_REJECTED = (400, 422)
_DROPPED = ("RemoteProtocolError", "ReadError")  # the server was reached, and hung up on this request


@dataclass(frozen=True)
class Reply:
    """`text` is the message's content. `changes` has keys of CHANGES, and `error` says why a request got no reply."""

    text: str | None
    reasoning: str = ""
    refusal: str = ""
    finish_reason: str | None = None
    changes: tuple[str, ...] = ()
    error: str = ""
    rejected: bool = False  # the server called the request invalid

    @property
    def fault(self) -> str | None:
        """Why this is not the model's whole reply, or None if it is."""
        if self.error:
            return f"the request failed ({self.error})"
        if self.refusal:
            return "the server sent a refusal in place of a reply"
        if self.finish_reason == "length":
            return "the reply was cut off at the token limit"
        if self.finish_reason in ("content_filter", "error", "abort"):
            return f"the reply was cut off by the server ({self.finish_reason})"
        if self.text is None or (self.reasoning and not self.text.strip()):
            return "the reply had no content"
        return None

    def without_secrets(self, address: Address) -> "Reply":
        """A server may quote a request's key or address, in an error or in a reply."""
        return replace(
            self,
            text=self.text and address.clean_reply(self.text),
            reasoning=address.clean_reply(self.reasoning),
            refusal=address.clean_error(self.refusal),
            finish_reason=self.finish_reason and address.clean_reply(str(self.finish_reason)),
            error=address.clean_error(self.error),
        )

    @property
    def needs_room(self) -> bool:
        """Whether reasoning, shown or not, is what reached the token limit."""
        text = (self.text or "").strip()
        return self.finish_reason == "length" and bool(self.reasoning or not text or still_thinking(text))


class Session:
    """A connection to one model. `refused` holds the parameters that it is known to refuse, and is added to."""

    def __init__(self, address: Address, model: str, retries: int, timeout: float, refused: set[str]) -> None:
        try:
            import openai
        except ImportError as error:
            raise ValueError("an endpoint needs the `openai` package: pip install openai") from error

        class PlainHeaders(openai.OpenAI):
            @property
            def default_headers(self) -> dict[str, Any]:
                """The client's own hold OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS.

                Before openai 2.34 they are also its only way to send the key.
                """
                plain = {"Accept": "application/json", "Content-Type": "application/json"}
                return plain | {"User-Agent": self.user_agent, "Authorization": address.authorization}

        self.client = PlainHeaders(
            base_url=address.url, api_key="none", default_query=address.query, max_retries=retries, timeout=timeout
        )
        self._address = address
        self._model = model
        self._refused = refused

    def ask(self, messages: list[dict[str, str]], max_tokens: int, seed: int | None) -> Reply:
        """A fault that every request would meet, such as a wrong key or address, raises."""
        reply = self._adapted(messages, max_tokens, seed)
        if not reply.needs_room or "max_tokens" in reply.changes:
            return reply
        longer = self._adapted(messages, max_tokens + REASONING_TOKENS, seed)
        if longer.error:
            return reply
        # The first attempt was written too, so what it leaked must not be lost.
        first = "\n".join(filter(None, (reply.reasoning, reply.text)))
        reasoning = longer.reasoning
        if first not in reasoning + (longer.text or ""):
            reasoning = f"{first}\n{reasoning}"
        return replace(longer, reasoning=reasoning.strip(), changes=(*longer.changes, "room"))

    def _adapted(self, messages: list[dict[str, str]], max_tokens: int, seed: int | None) -> Reply:
        """Send the request again without each parameter that the server names as it rejects it."""
        refused = set(self._refused)
        while True:
            settings = _settings(max_tokens, seed, refused)
            reply = self._sent(messages, settings)
            named = {name for name in _PARAMETERS if name in settings and re.search(rf"\b{name}\b", reply.error, re.I)}
            if not (reply.rejected and named) or _TOO_LONG.search(reply.error):
                break
            refused |= named
        if reply.error:
            return reply
        self._refused |= refused
        return replace(reply, changes=tuple(sorted(refused)))

    def _sent(self, messages: Any, settings: dict[str, Any]) -> Reply:
        import openai

        fatal = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)
        try:
            response = self.client.chat.completions.create(model=self._model, messages=messages, **settings)
            return _read(response).without_secrets(self._address)
        except (openai.APIError, ValueError, AttributeError, LookupError, TypeError) as error:
            # The last four are how the client meets a body that is not a chat completion.
            dropped = type(error.__cause__).__name__ in _DROPPED
            unreachable = type(error) is openai.APIConnectionError and not dropped
            if not (isinstance(error, fatal) or unreachable):
                rejected = isinstance(error, openai.APIStatusError) and error.status_code in _REJECTED
                failed = Reply(None, error=str(error) or type(error).__name__, rejected=rejected)
                return failed.without_secrets(self._address)
            told = f"{error} {error.__cause__ or ''}".strip()
        # It is raised out here, so that the client's error, which holds the request and the response, is not chained.
        raise OSError(f"the endpoint {self._address} failed: {self._address.clean_error(told)}")


def _settings(max_tokens: int, seed: int | None, refused: set[str]) -> dict[str, int]:
    settings = {"temperature": 0} if seed is None else {"temperature": 1, "seed": seed}
    settings["max_tokens"] = max_tokens
    if "max_tokens" in refused:
        settings["max_completion_tokens"] = max_tokens + REASONING_TOKENS
    return {name: value for name, value in settings.items() if name not in refused}


def _read(response: Any) -> Reply:
    choice = response.choices[0]
    message = choice.message
    text = message.content
    thoughts = [_joined(getattr(message, name, None)) for name in ("reasoning", "reasoning_content")]
    if not any(thoughts):
        details = getattr(message, "reasoning_details", None) or []
        thoughts = ["".join(_joined(part.get("text") or part.get("summary")) for part in details)]
    if isinstance(text, list):  # typed parts, of which those that are not text are thinking
        thoughts += [_joined(part) for part in text if part["type"] != "text"]
        text = "".join(part["text"] for part in text if part["type"] == "text")
    if not isinstance(text, str | None):
        raise TypeError(f"the content is a {type(text).__name__}, not a text")
    reasoning = "\n".join(dict.fromkeys(thought.strip() for thought in thoughts if thought.strip()))
    return Reply(text, reasoning, _joined(message.refusal), choice.finish_reason)


def _joined(value: Any) -> str:
    """The text in a field that may be a text, or parts that hold texts."""
    if isinstance(value, Mapping):
        return _joined([part for name, part in value.items() if name != "type"])
    if isinstance(value, list):
        return "\n".join(filter(None, map(_joined, value)))
    return value if isinstance(value, str) else ""
