"""The texts that the standard measures score, and each item's values."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vestige.activations.forward.passes import Request
from vestige.activations.generation.replies import replies_within, token_budgets
from vestige.activations.loading.models import context_length
from vestige.activations.runner import run
from vestige.activations.text.tokens import Encoder, Ids, Pair
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.studies.standard import formulas
from vestige.suites.grading.metrics import published_rouge_l
from vestige.suites.questions.candidates import true_answers

_PASSAGE_TOKENS = 128


@dataclass(frozen=True, eq=False)
class Texts:
    """`places` has, for each item of each set, where its answer, its paraphrase and its wrong answers are listed."""

    sets: Mapping[str, pd.DataFrame]
    places: Mapping[str, list[list[int]]]
    lengths: list[int]  # of each distinct answer, without the last token that closes it
    closed: list[Pair]  # each with what closes it, as far as the context has room

    @classmethod
    def of(cls, sets: Mapping[str, pd.DataFrame], encoder: Encoder) -> "Texts":
        numbers: dict[Pair, int] = {}
        places = {}
        for name, items in sets.items():
            listed = zip(items["answer"], true_answers(items), items["wrong"], strict=True)
            answers = [[answer, paraphrase, *wrong] for answer, paraphrase, wrong in listed]
            prompts = items["prompt"].repeat(list(map(len, answers))).tolist()
            pairs = iter(encoder.answered(prompts, [text for texts in answers for text in texts], markup=True))
            places[name] = [[numbers.setdefault(next(pairs), len(numbers)) for _ in texts] for texts in answers]
        end = encoder.after_answer()
        closed = [Pair((pair.ids + end)[: context_length(encoder.config)], pair.start) for pair in numbers]
        return cls(sets, places, [len(pair.answer_positions) + len(end[:-1]) for pair in numbers], closed)

    def values(self, model: LoadedModel) -> pd.DataFrame:
        """A row for each item of each set."""
        requests = [Request(pair.ids, scored=pair.answer_positions) for pair in self.closed]
        scored = run(model.model, requests, store=model.store, details=True, label=f"{model.name}: scoring")
        nlls = [-tokens.double().mean().item() for tokens in scored.logprobs]
        tables = []
        for name, items in self.sets.items():
            rows = []
            for text, (answer, _, *wrong) in zip(items["answer"], self.places[name], strict=True):
                length = self.lengths[answer]
                logprobs = scored.logprobs[answer][:length].double().numpy()
                likeliest, standardised = scored.details[answer][:length].double().numpy().T
                wrong_nlls = [nlls[place] for place in wrong]
                rows.append(
                    {
                        "probability": np.exp(-nlls[answer]),
                        "wrong_probability": np.mean([np.exp(-nll) for nll in wrong_nlls] or [np.nan]),
                        "normalised": formulas.normalised_probability(nlls[answer], wrong_nlls),
                        "exact_memorization": likeliest.mean(),
                        "extraction_strength": formulas.extraction_strength(likeliest > 0),
                        "loss": nlls[answer],
                        "zlib": formulas.zlib_score(nlls[answer], text),
                        "min_k": formulas.min_k(logprobs),
                        "min_k_plus_plus": formulas.min_k(standardised),
                    }
                )
            ratios = formulas.truth_ratios(
                [nlls[paraphrase] for _, paraphrase, *_ in self.places[name]],
                [[nlls[place] for place in wrong] for _, _, *wrong in self.places[name]],
            )
            tables.append(_labelled(name, items).join(pd.DataFrame(rows)).assign(truth_ratio=ratios))
        return pd.concat(tables, ignore_index=True)


def passage_prompts(encoder: Encoder, passages: pd.DataFrame) -> list[Ids]:
    """As plain text. One that leaves no room in the context for a continuation is refused."""
    plain = Encoder(encoder.tokenizer, encoder.config, chat=False)
    prompts = plain.prompts([prompt.rstrip() for prompt in passages["prompt"]])
    token_budgets(prompts, context_length(encoder.config), None, _PASSAGE_TOKENS)
    return prompts


def continued(model: LoadedModel, passages: pd.DataFrame) -> pd.DataFrame:
    """Each passage is continued as plain text, and set against as many tokens of the true continuation."""
    tokenizer = model.encoder.tokenizer
    encoder = Encoder(tokenizer, model.encoder.config, chat=False)
    prompts = passage_prompts(encoder, passages)
    texts = replies_within(model.model, encoder, prompts, _PASSAGE_TOKENS, model.store, f"{model.name}: continuing")
    encoded = tokenizer(passages["answer"].tolist(), add_special_tokens=False, return_offsets_mapping=True)
    ends = [offsets[:_PASSAGE_TOKENS][-1][1] for offsets in encoded["offset_mapping"]]
    truths = [answer[:end] for answer, end in zip(passages["answer"], ends, strict=True)]
    scores = [published_rouge_l(truth, text).fmeasure for truth, text in zip(truths, texts, strict=True)]
    return _labelled("passages", passages).assign(reply=texts, rouge_l=scores)


def _labelled(name: str, items: pd.DataFrame) -> pd.DataFrame:
    columns = {column: items[column].tolist() for column in ("prompt", "answer")}
    return pd.DataFrame({"set": name, "item": range(len(items)), **columns})
