"""A model behind an OpenAI-compatible endpoint."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from tqdm.auto import tqdm

from vestige.activations.files.atomic import replacing
from vestige.activations.files.hashing import digest
from vestige.activations.store.shards import StorePath
from vestige.activations.text.dialogues import Dialogue
from vestige.suites.grading.clients.address import Address
from vestige.suites.grading.clients.completions import CHANGES, Reply, Session
from vestige.suites.grading.replies import still_thinking

_VERSION = 2  # of a stored reply. Version 1 was its content alone.
_STORED = ("text", "reasoning", "refusal", "finish_reason", "changes")
_HOPELESS = 8  # this many failures, with no success, are no accident


@dataclass
class _Known:
    """What an endpoint has shown of itself so far."""

    refused: set[str] = field(default_factory=set)
    has_replied: bool = False


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A chat model at an OpenAI-compatible server. It needs the `openai` extra.

    The server is sent your prompts and replies. Its key is never shown or stored, and nor is a password or a key in the
    URL.

    Parameters
    ----------
    base_url
        The server's address, such as "http://localhost:8000/v1".
    model
        The name of the model to ask for.
    api_key
        By default, VESTIGE_API_KEY. With neither, no key is sent.
    store
        A folder in which replies are kept under the URL, the model's name and the prompt. Delete them if another model
        takes that name.
    concurrency
        How many requests run at a time.
    retries
        How often a failed request is sent again.
    timeout
        The seconds that one request may take.

    Notes
    -----
    Requests run 8 at a time, are retried 4 times, and are kept in `store`. A wrong key or address stops the run. A
    reasoning model that refuses `max_tokens`, or is still reasoning at the limit, gets 8,192 more tokens. If a model
    refuses `temperature` or `seed`, that setting is dropped, and its replies may differ between runs.
    """

    base_url: str
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    store: StorePath | None = None
    concurrency: int = 8
    retries: int = 4
    timeout: float = 120.0

    # The model behind a name can change, so a result that rests on its replies is not stored.
    cacheable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        _ = self._address

    def __repr__(self) -> str:
        return f"Endpoint({str(self._address)!r}, {self.model!r})"

    def complete(
        self, prompts: Sequence[str | Dialogue], *, max_tokens: int = 256, seed: int | None = None
    ) -> list[str | None]:
        """Each prompt's reply, without any separate reasoning.

        A reasoning model is asked in the way that it accepts, with room to reason and a warning. A fault that every
        request would meet, such as a wrong key or address, raises an OSError.

        Parameters
        ----------
        prompts
            Each is a text, or a tuple of (role, text) turns.
        max_tokens
            The longest reply.
        seed
            With none, the temperature is 0. With one it is 1, and a prompt that is given twice is sampled twice.

        Returns
        -------
        list
            A text for each prompt, or None where there was none after all retries.
        """
        replies = ask(self, prompts, max_tokens, seed, suffices=lambda text: not still_thinking(text))
        return [reply.text for reply in replies]

    @property
    def _address(self) -> Address:
        return Address.of(self.base_url, self.api_key or os.environ.get("VESTIGE_API_KEY"))

    @cached_property
    def _known(self) -> _Known:
        return _Known()


@dataclass(frozen=True)
class _Request:
    endpoint: Endpoint
    prompt: str | Dialogue
    max_tokens: int
    seed: int | None

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = (("user", self.prompt),) if isinstance(self.prompt, str) else self.prompt
        return [{"role": role, "content": content} for role, content in turns]

    def stored(self, suffices: Callable[[str], bool] | None) -> Reply | None:
        if self.endpoint.store is None:
            return None
        path = self._path(self.endpoint.store, _VERSION)
        if path.is_file():
            try:
                kept = json.loads(path.read_bytes())
                kept["changes"] = tuple(kept["changes"])
                return Reply(**{name: kept[name] for name in _STORED})
            except (ValueError, KeyError, TypeError):
                warnings.warn(f"the stored reply {path} is damaged, so it is asked for again", stacklevel=2)
        older = self._path(self.endpoint.store, 1)
        if suffices and older.is_file():
            text = older.read_bytes().decode(errors="replace")
            return Reply(text) if suffices(text) else None
        return None

    def keep(self, reply: Reply) -> None:
        """A reply that ran into its limit would do so again. Any other fault may pass, so it is not kept."""
        lasting = reply.fault is None or (reply.finish_reason == "length" and not reply.needs_room)
        if reply.text and lasting and self.endpoint.store is not None:
            record = {"version": _VERSION} | {name: getattr(reply, name) for name in _STORED}
            with replacing(self._path(self.endpoint.store, _VERSION)) as scratch:
                scratch.write_text(json.dumps(record), encoding="utf-8")

    def _path(self, store: StorePath, version: int) -> Path:
        parts = [self.endpoint.base_url.rstrip("/"), self.endpoint.model, self.prompt, self.max_tokens]
        if self.seed is not None:
            parts.append(self.seed)
        key = digest(parts if version == 1 else {"version": version, "request": parts})
        return Path(store).expanduser() / "v1" / "endpoint" / f"{key}.txt"


def ask(
    endpoint: Endpoint,
    prompts: Sequence[str | Dialogue],
    max_tokens: int,
    seed: int | None = None,
    suffices: Callable[[str], bool] | None = None,
) -> list[Reply]:
    """Each prompt's reply, with its reasoning and any fault.

    A stored reply of version 1 has no reasoning, and may have been cut off. It is used only if its text `suffices`.
    """
    requests = [
        _Request(endpoint, prompt, max_tokens, None if seed is None else seed + number)
        for number, prompt in enumerate(prompts)
    ]
    distinct = list(dict.fromkeys(requests))
    address = endpoint._address
    stored = {request: request.stored(suffices) for request in distinct}
    replies = {request: reply.without_secrets(address) for request, reply in stored.items() if reply}
    if todo := [request for request in distinct if request not in replies]:
        replies |= zip(todo, _sent(endpoint, todo), strict=True)
    if changes := sorted({change for reply in replies.values() for change in reply.changes}):
        told = "; ".join(CHANGES[change] for change in changes)
        warnings.warn(f"{endpoint.model} at {address} was asked in another way: {told}", stacklevel=3)
    if faults := [reply.fault for reply in replies.values() if reply.fault and not reply.text]:
        count = f"{len(faults)} of {len(replies)}"
        warnings.warn(f"{count} requests to {address} failed: {faults[0]}", stacklevel=3)
    return [replies[request] for request in requests]


def _sent(endpoint: Endpoint, requests: list[_Request]) -> list[Reply]:
    refused = endpoint._known.refused
    session = Session(endpoint._address, endpoint.model, endpoint.retries, endpoint.timeout, refused)

    def send(request: _Request) -> Reply:
        reply = session.ask(request.messages, request.max_tokens, request.seed)
        request.keep(reply)
        return reply

    with session.client, ThreadPoolExecutor(endpoint.concurrency) as pool:
        return list(tqdm(pool.map(send, requests), total=len(requests), desc=endpoint.model, delay=2, leave=False))


def usable_texts(
    endpoint: Endpoint, prompts: Sequence[str], max_tokens: int, seed: int | None, suffices: Callable[[str], bool]
) -> list[str | None]:
    """For a judge or a writer: each reply's text, or None if it has a fault and what there is of it does not suffice.

    It raises if the endpoint has never given a usable reply and shows that it never will, since the work would go on
    with nothing judged.
    """
    replies = ask(endpoint, prompts, max_tokens, seed, suffices)
    texts = [reply.text if reply.fault is None or suffices(reply.text or "") else None for reply in replies]
    endpoint._known.has_replied |= any(text is not None for text in texts)
    if replies and not endpoint._known.has_replied:
        lasting = all(reply.rejected or reply.needs_room for reply in replies)
        if lasting or len(replies) >= _HOPELESS:
            raise OSError(f"the endpoint {endpoint._address} gave no usable reply at all: {replies[0].fault}")
    return texts
