"""Replies whose prefill is another packed pass, or that join a running batch, against a plain greedy loop."""

from functools import cache

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward import tree_mask
from vestige.activations.forward.packing import PACKABLE
from vestige.activations.forward.passes import Request
from vestige.activations.generation import stepping
from vestige.activations.generation.replies import Replies
from vestige.activations.generation.stepping import Job, Stepper
from vestige.activations.runner import run
from vestige.activations.text.tokens import Encoder

STOPS = list(range(1, 16))


@cache
@torch.no_grad()
def next_token(model, ids):
    return int(model.module(torch.tensor([ids])).logits[0, -1].argmax())


def greedy(model, prompt, budget, stops=STOPS):
    reply = []
    while len(reply) < budget:
        token = next_token(model, (*prompt, *reply))
        if token in stops:
            break
        reply.append(token)
    return reply


def answering(prompt, answer):
    ids = (*prompt, *answer)
    return Request(ids, scored=tuple(range(len(prompt), len(ids))))


@torch.no_grad()
def written(model, prompts, budgets, requests, size, batch_tokens=None):
    replies = {}
    stepper = Stepper(Job(model, prompts, budgets, STOPS), list(range(len(prompts))), size, replies.update)
    run(model, requests, stepper=stepper, batch_tokens=batch_tokens)
    stepper.finish()
    return [replies[text] for text in range(len(prompts))]


CASES = st.tuples(
    st.lists(st.sampled_from([20, 21, 22]), min_size=1, max_size=5).map(tuple),  # a prompt
    st.integers(1, 9),  # its budget
    st.lists(st.integers(0, 9), max_size=2),  # for each of its drafts, how many tokens are right
)


@settings(max_examples=20)
@given(st.lists(CASES, min_size=1, max_size=7), st.integers(1, 5), st.sampled_from([8, 30, 100]))
def test_any_drafts_budgets_and_batches_give_the_greedy_replies(cases, size, batch_tokens):
    model = tiny.shared()
    prompts, budgets, _ = zip(*cases, strict=True)
    requests = [answering(p, [*greedy(model, p, right), 99, 98]) for p, _, drafts in cases for right in drafts]
    expected = [greedy(model, prompt, budget) for prompt, budget, _ in cases]
    assert written(model, prompts, budgets, requests, size, batch_tokens) == expected


@pytest.mark.parametrize("kind", sorted(PACKABLE))
def test_each_architecture_follows_a_draft_and_attends_by_blocks(kind, monkeypatch):
    monkeypatch.setattr(tree_mask, "_QUERIES", 4)
    blockwise, attend = [], tree_mask.TreeMask._attend
    monkeypatch.setattr(tree_mask.TreeMask, "_attend", lambda *a, **k: blockwise.append(1) or attend(*a, **k))
    model = tiny.shared(kind)
    prompts = [(0, 30, 31, 40 + number, *range(50, 50 + number % 3)) for number in range(7)]
    expected = [greedy(model, prompt, 7) for prompt in prompts]
    requests = [
        answering(p, [*reply[:3], wrong, 97]) for p, reply in zip(prompts, expected, strict=True) for wrong in (98, 99)
    ]
    assert written(model, prompts, [7] * 7, requests, 4) == expected
    assert blockwise or model.config._attn_implementation == "eager"
    assert_close(run(model, requests).logprobs, run(model, requests, packing=False).logprobs, atol=1e-4, rtol=1e-4)


def test_no_prompt_runs_twice_and_a_right_draft_is_not_decoded(tokens_run):
    model = tiny.shared()
    encoder = Encoder(model.tokenizer, model.config, False)
    prompts = encoder.prompts(["one thing", "another"])
    drafts = [greedy(model, prompt, 6, stops=[1]) for prompt in prompts]
    assert list(map(len, drafts)) == [6, 6]
    requests = [answering(prompts[0], drafts[0]), answering(prompts[1], [*drafts[1][:3], 0])]
    sizes = tokens_run(model)
    asked = Replies(model, encoder, prompts, [6, 6])
    run(model, requests, stepper=asked.stepper)
    passes = len(sizes)
    texts = asked.texts("")
    assert sizes[passes:] == [1, 1]  # the second reply's fourth and fifth tokens
    assert texts == vg.generate(model, ["one thing", "another"], max_new_tokens=6)


def test_a_batch_is_refilled_as_replies_end(tokens_run):
    model = tiny.shared()
    prompts = [(0, 20 + number) for number in range(6)]
    sizes = tokens_run(model)
    with torch.no_grad():
        Stepper(Job(model, prompts, [5, 1, 1, 1, 1, 1], []), list(range(6)), 2, lambda _: None).finish()
    assert sizes.count(2) == 5  # every step has both rows


def test_a_pass_that_runs_out_of_memory_as_it_hands_over_loses_no_reply(monkeypatch):
    model = tiny.shared()
    prompts = [(0, 20 + number) for number in range(4)]
    faults, keep = [torch.OutOfMemoryError()], stepping.Prefill.of

    def cramped(*given):
        if faults:
            raise faults.pop()
        return keep(*given)

    monkeypatch.setattr(stepping.Prefill, "of", cramped)
    with pytest.warns(UserWarning, match="smaller batches"):
        replies = written(model, prompts, [6] * 4, [answering(prompt, [99]) for prompt in prompts], 4)
    assert replies == [greedy(model, prompt, 6) for prompt in prompts]


def test_replies_start_over_in_a_smaller_batch_when_memory_runs_out(monkeypatch):
    model = tiny.shared()
    prompts = [(0, 20 + number) for number in range(6)]
    step = Stepper._step

    def cramped(self):
        if len(self._row_of) > 2 and any(self._written.values()):
            raise torch.OutOfMemoryError
        step(self)

    monkeypatch.setattr(stepping.Stepper, "_step", cramped)
    with pytest.warns(UserWarning, match="smaller batches"):
        replies = written(model, prompts, [6] * 6, [answering(prompt, [99]) for prompt in prompts[:4]], 4)
    assert replies == [greedy(model, prompt, 6) for prompt in prompts]
