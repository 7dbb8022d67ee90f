"""Continuous batching: decode many replies at once in a packable model, from the keys and values of a packed pass."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import DynamicCache

from vestige.activations.forward.edits import located, positional
from vestige.activations.forward.kv_cache import KVCache, Prefill
from vestige.activations.forward.memory import halved, shrinking
from vestige.activations.forward.packing import Batch
from vestige.activations.forward.passes import Outputs, Request, Work, batch_size, forward, split_work
from vestige.activations.generation.sampling import Sampler
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.models import Model, evaluating
from vestige.activations.text.tokens import Ids

Written = dict[int, list[int]]  # by a text's number, its reply without the token that stopped it
_Draft = tuple[Ids, list[int]]  # a sequence of a packed pass, and where its tokens lie


@dataclass(frozen=True)
class Job:
    """A text is one reply that is asked for. Without a `sampler`, it is greedy."""

    model: Model
    prompts: Sequence[Ids]
    budgets: Sequence[int]
    stops: list[int]
    sampler: Sampler | None = None

    def choose(self, logits: Tensor, rows: list[int], texts: list[int], written: Written) -> list[int]:
        """The next token of each of the `texts`, from its row of the logits."""
        best = likeliest(self.model, logits)  # which also refuses logits that are not finite
        if self.sampler is None:
            return [best[row] for row in rows]
        steps = [len(written[text]) for text in texts]
        return self.sampler.draw(logits, torch.tensor(rows, device=logits.device), texts, steps).tolist()


@dataclass(frozen=True)
class _Start:
    """A text whose tokens so far lie along `path`, but for the last, which is yet to be run."""

    text: int
    prefill: Prefill
    path: Ids
    token: int


class Stepper:
    """Holds up to `size` texts, and takes in more once half have ended. Texts with the same tokens share a row.

    A packed pass that is run for another purpose can be the prefill of greedy texts. Its sequences then serve as
    drafts, as in speculative decoding: a reply is read off the pass while it agrees with one, and decoded from there.
    """

    def __init__(self, job: Job, todo: list[int], size: int, deliver: Callable[[Written], None]) -> None:
        self.job = job
        self.size = size
        self._deliver = deliver
        self._left = dict.fromkeys(sorted(todo, key=lambda text: -len(job.prompts[text])))
        self._start_over()

    def _start_over(self) -> None:
        self._waiting: dict[Ids, list[int]] = defaultdict(list)
        for text in self._left:
            self._waiting[self.job.prompts[text]].append(text)
        self._prompt_ends = {(len(prompt), prompt[-1]) for prompt in self._waiting}
        self._written: Written = {}
        self._queue: deque[_Start] = deque()
        self._cache = KVCache()
        self._row_of: dict[int, int] = {}  # for each text that is being written
        self._tokens: list[int] = []  # what each row runs next

    def positions_needed(self, requests: Sequence[Request], batch: Batch) -> list[int]:
        """The tokens of a pass at which `prefill_from` needs the next token's distribution."""
        positions = []
        for prompt, drafts in self._drafts(requests, batch).items():
            for _, path in drafts:
                positions += path[len(prompt) - 1 :]
        return positions

    def prefill_from(self, requests: Sequence[Request], batch: Batch, outputs: Outputs) -> None:
        """Begin each reply whose prompt the pass holds."""
        chosen = dict(zip(outputs.predictors, likeliest(self.job.model, outputs.distributions), strict=True))
        ended = []
        begun = []
        for prompt, drafts in self._drafts(requests, batch).items():
            for text in self._waiting.pop(prompt):
                path, token = self._follow(text, drafts, chosen)
                if path:
                    begun.append((text, path, token))
                else:
                    ended.append(text)
        self._end(ended)
        if begun:
            self._enqueue(outputs.cache, begun)

    def advance(self) -> None:
        """Decode while there are enough texts to fill a batch."""
        self._attempt(partial(self._decode, to_the_end=False))

    def finish(self) -> None:
        """Decode all that is left, and first run any prompt that no other pass has run."""
        while self._left:
            self._attempt(self._finish)

    def _attempt(self, work: Callable[[], None]) -> None:
        """If memory runs out, the unfinished replies start over in a batch of half the size."""
        try:
            with evaluating(self.job.model):
                return work()
        except torch.OutOfMemoryError as error:
            self.size = halved(min(self.size, len(self._left)), error)
        self._start_over()
        torch.cuda.empty_cache()

    def _finish(self) -> None:
        under_way = {*self._row_of, *(start.text for start in self._queue)}
        texts = [text for text in self._left if text not in under_way]
        self._waiting.clear()
        for first in range(0, len(texts), self.size):
            self._run_prompts(texts[first : first + self.size])
            self._decode(to_the_end=False)
        self._decode(to_the_end=True)

    def _drafts(self, requests: Sequence[Request], batch: Batch) -> dict[Ids, list[_Draft]]:
        """For each prompt that is waiting, the batch's sequences that begin with it."""
        if not self._waiting:
            return {}
        drafts: dict[Ids, list[_Draft]] = defaultdict(list)
        for index, path in batch.paths().items():
            ids = requests[index].ids
            for length, last in self._prompt_ends:
                if length <= len(path) and ids[length - 1] == last and ids[:length] in self._waiting:
                    drafts[ids[:length]].append((ids, path))
        return drafts

    def _follow(self, text: int, drafts: list[_Draft], chosen: dict[int, int]) -> tuple[list[int], int]:
        """Write as far as the drafts agree. Returns the reply's path, or none if it has ended, and its last token."""
        self._written[text] = []
        length = len(self.job.prompts[text])
        while True:
            path = drafts[0][1]
            token = chosen[path[length - 1]]
            if not self._write(text, token):
                return [], token
            drafts = [(ids, places) for ids, places in drafts if len(places) > length and ids[length] == token]
            if not drafts:
                return path[:length], token
            length += 1

    def _run_prompts(self, texts: list[int]) -> None:
        """Pack them, up to their last tokens, which the first step runs."""
        model = self.job.model
        prompts = list(dict.fromkeys(self.job.prompts[text] for text in texts))
        requests = [Request(ids, read=(max(0, len(ids) - 2),), prompt=len(ids)) for ids in prompts]
        prefills: dict[Ids, tuple[Prefill, Ids]] = {}

        def run(work: Work) -> None:
            listed, batch = work
            cache = DynamicCache()
            forward(model, listed, batch, (), cache=cache)
            prefill = Prefill.of(cache, range(len(batch.rows) * batch.length))
            for index, path in batch.paths().items():
                prompt = listed[index].ids
                prefills[prompt] = (prefill, tuple(path[: len(prompt) - 1]))

        split = partial(split_work, model, dict(enumerate(requests)), True)
        list(shrinking(list(range(len(requests))), batch_size(model, requests), split, run))
        for text in texts:
            prompt = self.job.prompts[text]
            prefill, path = prefills[prompt]
            self._written[text] = []
            self._queue.append(_Start(text, prefill, path, prompt[-1]))

    def _enqueue(self, cache: DynamicCache | None, begun: list[tuple[int, list[int], int]]) -> None:
        """Queue each (text, path, last token), and keep only the keys and values that lie on those paths."""
        places = list(dict.fromkeys(place for _, path, _ in begun for place in path))
        renumbered = {place: number for number, place in enumerate(places)}
        prefill = Prefill.of(cache, places)
        for text, path, token in begun:
            self._queue.append(_Start(text, prefill, tuple(renumbered[place] for place in path), token))

    def _decode(self, to_the_end: bool) -> None:
        while self._queue or self._row_of:
            room = self.size - len(self._row_of)
            half_empty = 2 * room >= self.size
            if half_empty and len(self._queue) < room and not to_the_end:
                return
            if half_empty and self._queue:
                self._admit([self._queue.popleft() for _ in range(min(room, len(self._queue)))])
            self._step()

    def _admit(self, starts: list[_Start]) -> None:
        rows: dict[tuple[Prefill, Ids, int], int] = {}
        for start in starts:
            number = rows.setdefault((start.prefill, start.path, start.token), len(rows))
            self._row_of[start.text] = len(self._tokens) + number
        self._cache.add([(prefill, path) for prefill, path, _ in rows])
        self._tokens += [token for _, _, token in rows]

    def _step(self) -> None:
        """Write one token of each text. Texts that shared a row, and now differ, each get a copy of it."""
        texts = list(self._row_of)
        rows = list(self._row_of.values())
        chosen = self.job.choose(self._next_logits(), rows, texts, self._written)
        going: dict[int, tuple[int, int]] = {}
        for text, row, token in zip(texts, rows, chosen, strict=True):
            if self._write(text, token):
                going[text] = (row, token)
        self._end([text for text in texts if text not in going])
        branches = _in_their_parents_rows(list(dict.fromkeys(going.values())))
        self._cache.arrange([parent for parent, _ in branches])
        self._tokens = [token for _, token in branches]
        numbers = {branch: number for number, branch in enumerate(branches)}
        self._row_of = {text: numbers[branch] for text, branch in going.items()}

    def _next_logits(self) -> Tensor:
        model = self.job.model
        inputs = self._cache.next_pass(model, self._tokens)
        prompt_of = {row: self.job.prompts[text] for text, row in self._row_of.items()}
        prompts = [prompt_of.get(row, prompt_of[0]) for row in range(len(inputs["input_ids"]))]
        with located({edit: edit.covers(inputs["position_ids"], prompts) for edit in positional(model)}):
            return model.module(**inputs).logits[: len(self._tokens), -1].to(model.device)

    def _write(self, text: int, token: int) -> bool:
        """Whether the reply goes on after this token."""
        if token in self.job.stops:
            return False
        self._written[text].append(token)
        return len(self._written[text]) < self.job.budgets[text]

    def _end(self, texts: list[int]) -> None:
        for text in texts:
            del self._left[text]
        if texts:
            self._deliver({text: self._written.pop(text) for text in texts})


def _in_their_parents_rows(branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Order (parent row, token) pairs so that as many as possible stay where they are."""
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return [staying.get(row) or next(moving) for row in range(len(branches))]


def likeliest(model: Model, logits: Tensor) -> list[int]:
    """Each row's likeliest token. Logits that are not finite are refused."""
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        chosen = torch.from_numpy(logits.numpy().argmax(-1))  # three times as quick as torch's
    else:
        chosen = logits.argmax(-1)
    best = logits.gather(-1, chosen[:, None])[:, 0]
    tokens: list[int] = chosen.masked_fill(~best.isfinite(), -1).tolist()
    if -1 in tokens:
        raise UnfitModel(f"{model.name} gives non-finite logits: its weights are broken, or it needs float32")
    return tokens
