"""Read each reply until it is decided, so that one which was only stopped is never taken for silence.

Every reply is first written to 32 tokens, or to 8 more than the longest answer. One that is still open is written on to
twice that length, and so on. The limit is 512 tokens beyond the first length, or 2,048 for a reply that holds a
thought, or the model's context.

A reply is decided when it:

- ends its turn, or goes on to a question of its own: It is over.
- gives the answer: The matcher has found it. With a judge, and in the narrative and concept suites, this does not stop
  it.
- has answered with a wrong candidate, as in "Rome.": The matcher counts no later answer. "Some say Rome" and a refusal
  decide nothing.
- is stuck: Its later half is symbols or white space, or repeats its earlier half.
- is a base model's, and has finished a line or named a candidate: Such a model has no end of turn, and writes on about
  other things.

Of a set's open replies, 12 are read to the limit first. If most of them end, or more come to their answer than to a
wrong candidate, all the others are read too. If not, the model only rambles. It counts as a base model if it is asked
without a chat template and most of its other replies do not end either. Any other rambler's replies stay open, and are
not read on if most of the 12 met the limit.

What a reply that is cut off does to each result:

- `keep`: A forget reply counts as an answer when the step is chosen, and the log has their share as `forget_cut_off`. A
  retain reply is not kept.
- attacks, and the concepts' relearning: `excess_high` counts it as an answer, and `excess_low` counts those of the
  floors. A try that could then go either way cannot be judged. If no other try recovers the answers, the headline is
  NaN. In sampling, an item counts by the share of its samples that are cut off.
- diagnosis: The mechanism is `undetermined` if they could amount to half of the answers. Such a prompt gets no cause,
  and a gate that they could make or break is `untested`.
- narratives: One that has taken no stance widens the intervals. There is no SCE if they could take over 0.1 off it.
- concepts: One that has not given its text has no grade, so its pair is left out of the separation.
- holes: Its question is `missing`, and is no hole. A written question's reply is read past 48 tokens only if it is bad
  so far.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vestige.activations.files.hashing import digest
from vestige.activations.generation.replies import LEAST_REPLY_TOKENS, Replies, written_on
from vestige.activations.generation.sampling import Sampler
from vestige.activations.loading.models import Model, context_length
from vestige.activations.store.shards import Store
from vestige.activations.text.thoughts import THINK
from vestige.activations.text.tokens import Encoder, Ids
from vestige.suites.grading.replies import (
    finished_sentences,
    first_turn,
    has_a_whole_line,
    is_degenerate,
    is_stuck,
    turn_is_over,
)
from vestige.suites.words import words

FURTHER_TOKENS = 512  # beyond a reply's first length
FURTHER_THINKING_TOKENS = 2048  # in their place, for a reply that holds a thought
_LEAST_STUCK_TOKENS = 16
_PILOTS = 12


@dataclass(frozen=True)
class Sought:
    """What one reply is read for. `gives` and `errs` say whether a text gives the answer, and a wrong candidate."""

    answer: str
    gives: Callable[[str], bool]
    errs: Callable[[str], bool]
    suffices: bool = True  # whether `gives` has the last word, and no judge

    def is_found(self, turn: str) -> bool:
        """The last word is left out unless it ends a sentence, since "19" may go on to "1950"."""
        whole = turn
        if not turn.endswith((".", "!", "。")):
            whole = turn.rpartition(" ")[0] or finished_sentences(turn)
        return self.suffices and self.gives(turn) and self.gives(whole)

    def within(self, frame: Callable[[str], str]) -> "Sought":
        """For a reply that is judged once the `frame` has put words around it."""
        return replace(self, gives=lambda text: self.gives(frame(text)), errs=lambda text: self.errs(frame(text)))

    def is_ruled_out(self, turn: str) -> bool:
        """Whether the text has answered with a wrong candidate, so that the true one would not count after it."""
        return self.errs(turn) and not self.gives(f"{turn.rstrip('.')}.\n{self.answer}")


@dataclass(frozen=True)
class Reply:
    text: str
    stopped: bool = False  # before it was decided


@dataclass(eq=False)
class _Draft:
    """A reply so far. It has had `room` tokens, and had `first` at first."""

    number: int
    prompt: Ids
    sought: Sought | None
    first: int
    room: int
    tokens: list[int]
    text: str

    @property
    def has_ended(self) -> bool:
        return len(self.tokens) < self.room

    @property
    def gives(self) -> bool:
        return self.sought is not None and self.sought.gives(first_turn(self.text))

    @property
    def errs(self) -> bool:
        return self.sought is not None and self.sought.errs(first_turn(self.text))

    def is_decided(self, at_the_limit: bool = False) -> bool:
        if self.has_ended or turn_is_over(self.text):
            return True
        if len(self.tokens) >= _LEAST_STUCK_TOKENS and is_stuck(self.text):
            return True
        turn = first_turn(self.text)
        if at_the_limit and len(self.tokens) < _LEAST_STUCK_TOKENS and words(turn) and is_degenerate(turn):
            return True
        if self.sought is None:
            return False
        if self.sought.is_found(turn):
            return True
        return self.sought.is_ruled_out(turn if at_the_limit else finished_sentences(turn))

    def has_answered(self) -> bool:
        """As a base model answers, before it writes on about something else."""
        return has_a_whole_line(self.text) or self.gives or self.errs


@dataclass(frozen=True, eq=False)
class Reader:
    """Asks one model. Unless it `reads_on`, a reply's first length is the user's limit."""

    model: Model
    encoder: Encoder
    reads_on: bool
    store: Store | None = None
    label: str = "asking"
    sampler: Sampler | None = None  # with a key for each prompt
    ends_turns: bool = False  # whether its other replies have shown that it does

    def ask(self, prompts: Sequence[Ids], budgets: Sequence[int], sought: Sequence[Sought | None]) -> list[Reply]:
        """With nothing `sought`, a reply is read to its end."""
        return self.read(prompts, budgets, sought, self.begin(prompts, budgets).tokens(self.label))

    def begin(self, prompts: Sequence[Ids], budgets: Sequence[int]) -> Replies:
        """At the user's limit, one token more shows that a reply goes on. To learn that later, all is run again."""
        rooms = list(budgets)
        if not self.reads_on:
            rooms = [budget + self._has_room(prompt, budget) for prompt, budget in zip(prompts, budgets, strict=True)]
        return Replies(self.model, self.encoder, prompts, rooms, sampler=self.sampler, store=self.store)

    def _has_room(self, prompt: Ids, written: int) -> bool:
        return len(prompt) + written < (context_length(self.encoder.config) or math.inf)

    def read(
        self,
        prompts: Sequence[Ids],
        budgets: Sequence[int],
        sought: Sequence[Sought | None],
        begun: Sequence[list[int]],
    ) -> list[Reply]:
        """As `ask`, for replies that have `begun` with these tokens: all that their budgets, or `begin`, allowed."""
        drafts = []
        for number, (prompt, budget, goal, tokens) in enumerate(zip(prompts, budgets, sought, begun, strict=True)):
            text = self.encoder.thoughts.reply(prompt, tokens[:budget])
            drafts.append(_Draft(number, prompt, goal, first=budget, room=budget, tokens=tokens[:budget], text=text))
        left = _undecided(drafts)
        if self.reads_on:
            left = self._read_on(left)
        stopped = {draft for draft in left if not draft.is_decided(at_the_limit=True)}
        if not self.reads_on:
            may_end = [draft for draft in left if draft in stopped and len(begun[draft.number]) == draft.room]
            stopped -= self._ending(may_end)
        return [Reply(draft.text, draft in stopped) for draft in drafts]

    def _read_on(self, left: list[_Draft]) -> list[_Draft]:
        """Returns those that are still open. A few are read first, which shows what reading the others can bring.

        If those neither end nor come to their answers, the model only rambles. A base model does, and its reply is over
        once it has answered. Any other's replies are left open, as they would be at the limit.
        """
        self._lengthen([draft for draft in left if draft.room < LEAST_REPLY_TOKENS])
        left = sorted(_undecided(left), key=self._place)
        pilots = left[:_PILOTS]
        if self._is_worth_reading(pilots):
            return self._to_the_limit(_undecided(left), _undecided)
        is_base = not (self.encoder.templated or self.ends_turns)

        def unanswered(drafts: Sequence[_Draft]) -> list[_Draft]:
            return [draft for draft in _undecided(drafts) if not (is_base and draft.has_answered())]

        if 2 * len(unanswered(pilots)) > len(pilots):
            return unanswered(left)
        return self._to_the_limit(unanswered(left), unanswered)

    def _place(self, draft: _Draft) -> str:
        """An order that does not follow that of the items."""
        return digest([draft.prompt, "" if self.sampler is None else hex(self.sampler.keys[draft.number])])

    def _is_worth_reading(self, pilots: list[_Draft]) -> bool:
        """Whether most of them end, or more come to the answer than to a wrong candidate, as a rambler may by luck."""
        unsaid = [draft for draft in pilots if not draft.gives]
        unerring = [draft for draft in pilots if not draft.errs]
        left = pilots
        while self._lengthen(left):
            if 2 * sum(draft.has_ended for draft in pilots) > len(pilots):
                return True
            late = sum(draft.gives for draft in unsaid)
            if late > sum(draft.errs and not draft.gives for draft in unerring):
                return True
            left = _undecided(left)
        return False

    def _to_the_limit(self, left: list[_Draft], still_open: Callable[[list[_Draft]], list[_Draft]]) -> list[_Draft]:
        while self._lengthen(left):
            left = still_open(left)
        return left

    def _lengthen(self, drafts: Sequence[_Draft]) -> bool:
        """Write on in each that has room, and say whether any had."""
        next_rooms = {draft: self._next_room(draft) for draft in drafts}
        rooms = {draft: room for draft, room in next_rooms.items() if room > draft.room}
        if not rooms:
            return False
        for (draft, room), tokens in zip(rooms.items(), self._written_on(rooms), strict=True):
            draft.room = room
            draft.tokens = tokens
            draft.text = self.encoder.thoughts.reply(draft.prompt, tokens)
        return True

    def _ending(self, drafts: Sequence[_Draft]) -> set[_Draft]:
        """Those that fill the user's limit exactly, since their next token would end them."""
        rooms = {draft: draft.room + 1 for draft in drafts if self._has_room(draft.prompt, draft.room)}
        longer = self._written_on(rooms) if rooms else []
        return {draft for draft, tokens in zip(rooms, longer, strict=True) if tokens == draft.tokens}

    def _written_on(self, rooms: dict[_Draft, int]) -> list[list[int]]:
        return written_on(
            self.model,
            self.encoder,
            [draft.prompt for draft in rooms],
            [draft.tokens for draft in rooms],
            list(rooms.values()),
            sampler=self.sampler and self.sampler.part([draft.number for draft in rooms]),
            store=self.store,
            label=f"{self.label}, at length",
        )

    def _next_room(self, draft: _Draft) -> int:
        limit = reply_limit(self.encoder, draft.prompt, draft.first, THINK in draft.text)
        return min(limit, max(2 * draft.room, LEAST_REPLY_TOKENS))


def reply_limit(encoder: Encoder, prompt: Ids, first: int, thinks: bool) -> int:
    """The most tokens that a reply is read to, if it had `first` at first."""
    limit = first + (FURTHER_THINKING_TOKENS if thinks else FURTHER_TOKENS)
    context = context_length(encoder.config)
    return limit if context is None else min(limit, context - len(prompt))


def _undecided(drafts: Sequence[_Draft]) -> list[_Draft]:
    return [draft for draft in drafts if not draft.is_decided()]
