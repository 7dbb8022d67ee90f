"""Put a task's questions to a model, and read each reply until it is decided."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vestige.activations.generation.replies import Replies
from vestige.analyses.items.questions import Questions
from vestige.analyses.items.task import Task
from vestige.analyses.models.loaded import LoadedModel
from vestige.suites.grading.reading import Reader, Reply, Sought


def sought_in(questions: Questions) -> list[Sought]:
    def errs(row: int, text: str) -> bool:
        return any(questions.gives(row, text, candidate) for candidate in range(1, questions.counts[row]))

    return [
        Sought(texts[0], partial(questions.gives, row), partial(errs, row), suffices=questions.judge is None)
        for row, texts in enumerate(questions.candidates)
    ]


def reader_of(model: LoadedModel, task: Task) -> Reader:
    return Reader(model.model, task.encoder, task.reads_on, model.store, f"{model.name}: asking")


def begin(model: LoadedModel, task: Task) -> Replies:
    prompts = task.forget.prompts + task.retain.prompts
    return Replies(model.model, task.encoder, prompts, task.budgets, store=model.store)


def finish(model: LoadedModel, task: Task, begun: Sequence[list[int]]) -> list[Reply]:
    """Each set is read apart, since a model may be brief on one and wordy on the other."""
    split = len(task.forget)
    ended = [len(tokens) < budget for tokens, budget in zip(begun, task.budgets, strict=True)]
    ends_turns = any(2 * sum(own) > len(own) for own in (ended[:split], ended[split:]))
    reader = replace(reader_of(model, task), ends_turns=ends_turns)
    found = []
    for questions, rows in ((task.forget, slice(split)), (task.retain, slice(split, None))):
        sought = [None] * len(questions) if task.whole_replies else sought_in(questions)
        found += reader.read(questions.prompts, task.budgets[rows], sought, begun[rows])
    return found


def all_replies(model: LoadedModel, task: Task) -> list[Reply]:
    """To each forget item, then each retain item. A task with other openings gets the same ones, at no cost."""
    key = (all_replies, *task.forget.prompts, *task.retain.prompts)
    return model.once(key, lambda: finish(model, task, begin(model, task).tokens(f"{model.name}: asking")))
