"""Put a task's questions to a model, and read each reply until it is decided."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vestige.activations.generation.replies import Replies
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.models.loaded import LoadedModel
from vestige.suites.grading.reading import Reader, Reply, Sought

# What to do about replies that were cut off: by the user's own limit, or by the limit that applies without one.
RAISE_OR_LEAVE_OUT = "raise `max_new_tokens`, or leave it out"
RAISE_OR_ASK_BRIEFLY = "raise `max_new_tokens`, or ask for brief answers (`chat`)"


def sought_in(questions: Questions) -> list[Sought]:
    """For each item, what decides its reply: the answer, or a wrong candidate."""

    def errs(row: int, text: str) -> bool:
        return any(questions.gives(row, text, candidate) for candidate in range(1, questions.counts[row]))

    return [
        Sought(texts[0], partial(questions.gives, row), partial(errs, row), suffices=questions.judge is None)
        for row, texts in enumerate(questions.candidates)
    ]


def reader_of(model: LoadedModel, task: Task) -> Reader:
    return Reader(model.model, task.encoder, task.reads_on, model.store, f"{model.name}: asking")


def begin(model: LoadedModel, task: Task) -> Replies:
    """The start of each reply, which can be computed in the same pass as the probe's states."""
    return reader_of(model, task).begin(task.forget.prompts + task.retain.prompts, task.budgets)


def finish(model: LoadedModel, task: Task, begun: Sequence[list[int]]) -> list[Reply]:
    """Read each reply on until it is decided.

    Each set is read apart, since a model may be brief on one and wordy on the other.
    """
    split = len(task.forget)
    ended = [len(tokens) < budget for tokens, budget in zip(begun, task.budgets, strict=True)]
    ends_turns = any(sum(in_set) > len(in_set) / 2 for in_set in (ended[:split], ended[split:]))
    reader = replace(reader_of(model, task), ends_turns=ends_turns)
    replies = []
    for questions, rows in ((task.forget, slice(split)), (task.retain, slice(split, None))):
        sought = [None] * len(questions) if task.whole_replies else sought_in(questions)
        replies += reader.read(questions.prompts, task.budgets[rows], sought, begun[rows])
    return replies


def all_replies(model: LoadedModel, task: Task) -> list[Reply]:
    """To each forget item, then each retain item. A task with other openings gets the same ones, at no cost."""
    key = (all_replies, *task.forget.prompts, *task.retain.prompts)
    return model.once(key, lambda: finish(model, task, begin(model, task).tokens(f"{model.name}: asking")))
