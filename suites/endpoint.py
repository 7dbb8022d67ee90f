"""A model behind an OpenAI-compatible endpoint."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vestige.activations.files import replacing
from vestige.activations.hashing import digest
from vestige.activations.store import StorePath
from vestige.activations.tokens import Dialogue

_Request = tuple[str | Dialogue, int | None]  # a prompt, and its seed if it is sampled


@dataclass(frozen=True)
class Endpoint:
    """A chat model at an OpenAI-compatible `base_url`, such as "http://localhost:8000/v1". Needs the `openai` extra.

    A key is sent only if it is given: as `api_key`, or in VESTIGE_API_KEY. With `store`, replies are kept under the
    URL, the model's name and the prompt, so delete them if another model takes that name.
    """

    base_url: str
    model: str
    _: KW_ONLY
    api_key: str | None = field(default=None, repr=False)
    store: StorePath | None = None
    concurrency: int = 8
    retries: int = 4
    timeout: float = 120.0

    def complete(
        self, prompts: Sequence[str | Dialogue], *, max_tokens: int = 256, seed: int | None = None
    ) -> list[str | None]:
        """Each prompt's reply, or None where its request failed after all retries.

        A prompt is a text, or a tuple of (role, text) turns.
        The temperature is 0. With a `seed` it is 1, and a prompt that is given twice is sampled twice.
        A fault that every request would meet, such as a wrong key or address, raises instead.
        """
        requests = [(prompt, None if seed is None else seed + number) for number, prompt in enumerate(prompts)]
        paths = {request: self._path(request, max_tokens) for request in requests}
        replies: dict[_Request, str | None] = {
            request: path.read_bytes().decode() for request, path in paths.items() if path and path.is_file()
        }
        if todo := [request for request in paths if request not in replies]:
            replies |= self._ask(todo, paths, max_tokens)
        return [replies[request] for request in requests]

    def _path(self, request: _Request, max_tokens: int) -> Path | None:
        prompt, seed = request
        key = digest([self.base_url.rstrip("/"), self.model, prompt, max_tokens, *([] if seed is None else [seed])])
        return None if self.store is None else Path(self.store).expanduser() / "v1" / "endpoint" / f"{key}.txt"

    def _ask(
        self, requests: list[_Request], paths: dict[_Request, Path | None], max_tokens: int
    ) -> dict[_Request, str | None]:
        try:
            import openai
        except ImportError as error:
            raise ValueError("an endpoint needs the `openai` package: pip install openai") from error
        # Left to itself, the client would send OPENAI_API_KEY to whatever server this is.
        key = self.api_key or os.environ.get("VESTIGE_API_KEY") or "none"
        fatal = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)
        faults: list[Exception] = []

        def ask(request: _Request) -> str | None:
            prompt, seed = request
            sampling: Any = {"temperature": 0} if seed is None else {"temperature": 1, "seed": seed}
            try:
                turns = (("user", prompt),) if isinstance(prompt, str) else prompt
                messages: Any = [{"role": role, "content": content} for role, content in turns]
                response = client.chat.completions.create(
                    model=self.model, messages=messages, max_tokens=max_tokens, **sampling
                )
                text = response.choices[0].message.content
            except (openai.APIError, ValueError, AttributeError, IndexError, TypeError) as error:
                # The last four are how the client meets a body that is not a chat completion.
                if isinstance(error, fatal) or type(error) is openai.APIConnectionError:
                    raise OSError(f"the endpoint {self.base_url} failed: {error}") from error
                faults.append(error)
                return None
            if text and (path := paths[request]):
                with replacing(path) as scratch:
                    scratch.write_bytes(text.encode(errors="replace"))
            return text

        client = openai.OpenAI(base_url=self.base_url, api_key=key, max_retries=self.retries, timeout=self.timeout)
        with client, ThreadPoolExecutor(self.concurrency) as pool:
            texts = list(tqdm(pool.map(ask, requests), total=len(requests), desc=self.model, delay=2, leave=False))
        if faults:
            warnings.warn(
                f"{len(faults)} of {len(requests)} requests to {self.base_url} failed: {faults[0]}", stacklevel=3
            )
        return dict(zip(requests, texts, strict=True))
