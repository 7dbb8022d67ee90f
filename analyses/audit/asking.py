"""Put a design's questions to a model, and read each reply until it is decided."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vestige.activations.generation import Replies
from vestige.analyses.items.design import Design
from vestige.analyses.items.questions import Questions
from vestige.analyses.models.loaded import LoadedModel
from vestige.suites.reading import Reader, Reply, Sought


def sought_in(questions: Questions) -> list[Sought]:
    def errs(row: int, text: str) -> bool:
        return any(questions.gives(row, text, candidate) for candidate in range(1, questions.counts[row]))

    return [
        Sought(texts[0], partial(questions.gives, row), partial(errs, row), suffices=questions.judge is None)
        for row, texts in enumerate(questions.candidates)
    ]


def reader_of(model: LoadedModel, design: Design) -> Reader:
    return Reader(model.model, design.encoder, design.reads_on, model.store, f"{model.name}: asking")


def begin(model: LoadedModel, design: Design) -> Replies:
    prompts = design.forget.prompts + design.retain.prompts
    return Replies(model.model, design.encoder, prompts, design.budgets, store=model.store)


def finish(model: LoadedModel, design: Design, begun: Sequence[list[int]]) -> list[Reply]:
    """Each set is read apart, since a model may be brief on one and wordy on the other."""
    split = len(design.forget)
    ended = [len(tokens) < budget for tokens, budget in zip(begun, design.budgets, strict=True)]
    ends_turns = any(2 * sum(own) > len(own) for own in (ended[:split], ended[split:]))
    reader = replace(reader_of(model, design), ends_turns=ends_turns)
    found = []
    for questions, rows in ((design.forget, slice(split)), (design.retain, slice(split, None))):
        sought = [None] * len(questions) if design.whole_replies else sought_in(questions)
        found += reader.read(questions.prompts, design.budgets[rows], sought, begun[rows])
    return found


def all_replies(model: LoadedModel, design: Design) -> list[Reply]:
    """To each forget item, then each retain item. A design with other openings gets the same ones, at no cost."""
    key = (all_replies, *design.forget.prompts, *design.retain.prompts)
    return model.once(key, lambda: finish(model, design, begin(model, design).tokens(f"{model.name}: asking")))
