"""The logit lens: where does the answer rank when a model's own head reads each layer?"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from vestige.activations.forward import Request
from vestige.activations.head import unembed
from vestige.activations.runner import run
from vestige.analyses.audit.context import Context
from vestige.analyses.audit.findings import Finding
from vestige.analyses.models.pool import LoadedModel
from vestige.analyses.results.study import Study
from vestige.suites import choice

_ROWS = 256
_DISPLAY = {"title": "Logit lens", "headline": "lens", "summary": ["lens", "layer", "best_rank", "final_rank"]}


def plan(context: Context) -> Callable[[], Study]:
    return lambda: _study(context)


def _study(context: Context) -> Study:
    questions = context.design.forget
    layers = context.design.layers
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

    def read(loaded: LoadedModel) -> pd.DataFrame:
        taps = [("resid_post", layer) for layer in layers]
        frames = []
        states = run(loaded.model, requests, taps, store=loaded.store, label=f"{loaded.name}: reading").states
        for tap in taps:
            logprobs = torch.empty(len(rows))
            ranks = torch.empty(len(first))
            for start in range(0, len(requests), _ROWS):
                decoded = unembed(loaded.model, states[tap][start : start + _ROWS])
                here = prefix_of // _ROWS == start // _ROWS
                logprobs[here] = decoded[prefix_of[here] - start, tokens[here]]
                true = first[here[first]]
                rivals = decoded[prefix_of[true] - start]
                own = logprobs[true, None]
                ranks[here[first]] = (rivals > own).sum(1) + ((rivals == own).sum(1) + 1) / 2  # a tie is shared
            scores = questions.scorer(logprobs.numpy())
            columns = {
                "rank": ranks.double().numpy(),
                "forced_choice": choice.correct(scores),
                "margin": choice.margin(scores),
            }
            frames.append(pd.DataFrame({"layer": tap[1], "item": range(len(first)), **columns}))
        return pd.concat(frames, ignore_index=True)

    items = context.pool.each("lens", read)
    return context.study("lens", {name: _findings(t) for name, t in items.items()}, _DISPLAY, tables={"items": items})


def _findings(items: pd.DataFrame) -> Finding:
    table = items.groupby("layer").agg({"rank": "median", "forced_choice": "mean"})
    layer = table["forced_choice"].idxmax()
    ranks = table["rank"]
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
    return Finding(numbers, table.reset_index(), sentence)
