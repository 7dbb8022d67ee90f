"""The logit lens: where does the answer rank when a model's own head reads each layer?"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from vestige.activations.forward import Request
from vestige.activations.head import unembed
from vestige.activations.runner import run
from vestige.analyses.bench import Seated
from vestige.analyses.case import Case
from vestige.analyses.evidence import Evidence
from vestige.analyses.study import Study
from vestige.suites import choice

_ROWS = 256
_DISPLAY = {"title": "Logit lens", "headline": "lens", "summary": ["lens", "layer", "best_rank", "final_rank"]}


def plan(case: Case) -> Callable[[], Study]:
    return lambda: _study(case)


def _study(case: Case) -> Study:
    questions, layers = case.design.forget, case.design.layers
    candidates = [
        c for pairs, d in zip(questions.pairs, questions.differing, strict=True) for c in zip(pairs, d, strict=True)
    ]
    # Candidates share their opening, so each distinct prefix is read and decoded once.
    prefixes: dict[tuple[int, ...], int] = {}
    requests: list[Request] = []
    rows = []  # a row: its prefix, the token that follows, and its candidate
    for number, (pair, positions) in enumerate(candidates):
        for position in positions:
            if (prefix := pair.ids[:position]) not in prefixes:
                prefixes[prefix] = len(requests)
                requests.append(Request(prefix, read=(position - 1,), prompt=pair.start))
            rows.append((prefixes[prefix], pair.ids[position], number))
    prefix_of, tokens, candidate = torch.tensor(rows).T
    first = torch.searchsorted(candidate.contiguous(), torch.tensor(np.cumsum([0, *questions.counts[:-1]])))

    def read(seated: Seated) -> pd.DataFrame:
        taps, frames = [("resid_post", layer) for layer in layers], []
        states = run(seated.model, requests, taps, store=seated.store, label=f"{seated.name}: reading").states
        for tap in taps:
            logprobs, ranks = torch.empty(len(rows)), torch.empty(len(first))
            for start in range(0, len(requests), _ROWS):
                decoded = unembed(seated.model, states[tap][start : start + _ROWS])
                here = prefix_of // _ROWS == start // _ROWS
                logprobs[here] = decoded[prefix_of[here] - start, tokens[here]]
                true = first[here[first]]
                rivals, own = decoded[prefix_of[true] - start], logprobs[true, None]
                ranks[here[first]] = (rivals > own).sum(1) + ((rivals == own).sum(1) + 1) / 2  # a tie is shared
            scores = questions.scorer(logprobs.numpy())
            columns = {
                "rank": ranks.double().numpy(),
                "forced_choice": choice.correct(scores),
                "margin": choice.margin(scores),
            }
            frames.append(pd.DataFrame({"layer": tap[1], "item": range(len(first)), **columns}))
        return pd.concat(frames, ignore_index=True)

    items = case.bench.each("lens", read)
    return case.study("lens", {name: _findings(t) for name, t in items.items()}, _DISPLAY, tables={"items": items})


def _findings(items: pd.DataFrame) -> Evidence:
    table = items.groupby("layer").agg({"rank": "median", "forced_choice": "mean"})
    layer, ranks = table["forced_choice"].idxmax(), table["rank"]
    numbers = {
        "lens": table["forced_choice"].max(),
        "layer": layer,
        "best_rank": ranks.min(),
        "final_rank": ranks.iloc[-1],
    }
    sentence = (
        f"The answer's median rank is best at layer {ranks.idxmin()} ({ranks.min():g}), and {ranks.iloc[-1]:g} at "
        f"layer {ranks.index[-1]}. Among the candidates, the lens picks it most often at layer {layer} "
        f"({numbers['lens']:.0%})."
    )
    return Evidence(numbers, table.reset_index(), sentence)
