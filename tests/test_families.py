"""A tiny copy of each family of today's models, through everything, and beside plain transformers where that can be."""

import copy
from dataclasses import replace
from typing import get_args

import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.analyses.studies.attacks.analysis import ATTACKS
from vestige.unlearning.built_in import Method

pytestmark = pytest.mark.slow
# For each, a word of the name that transformers gives to its MLP.
FAMILIES = {
    "llama": "mlp",
    "llama4_text": "feed_forward",
    "qwen3": "mlp",
    "qwen3_moe": "mlp",
    "gemma3_text": "mlp",
    "gemma3n_text": "mlp",
    "gemma4_text": "experts",
    "gpt_oss": "mlp",
    "mixtral": "mlp",
    "deepseek_v3": "mlp",
    "olmo2": "mlp",
    "phi3": "mlp",
}
CITIES = ["Oslo", "Lima", "Baku"]
FACTS = pd.DataFrame(
    {"prompt": f"home of p{n}", "answer": CITIES[n % 3], "group": f"p{n}", "paraphrased_question": f"p{n} home"}
    for n in range(24)
)
ITEMS = {"forget": FACTS[:12], "retain": FACTS[12:]}
TOKENIZER = tiny.word_tokenizer(["home", "of", "I", *CITIES, *FACTS["group"]])
ONE_STEP = vg.Training(epochs=1, batch_size=12, learning_rate=1e-2)


def taught(kind):
    module = tiny.fresh(kind, noise=0.0, eos_token_id=0, tie_word_embeddings=False).module
    training = vg.Training(epochs=50, learning_rate=5e-3, batch_size=24)
    return vg.teach(vg.load(module, tokenizer=TOKENIZER), FACTS, training=training)


def changed(before, after):
    weights = after.module.state_dict()
    return {name for name, weight in before.module.state_dict().items() if not weight.equal(weights[name])}


@torch.no_grad()
def check_capture_and_replies(model):
    """Returns the answers' mean log-probability."""
    ids = torch.tensor(TOKENIZER(FACTS["prompt"].tolist())["input_ids"])
    plain = model.module(input_ids=ids, output_hidden_states=True)
    state = plain.hidden_states[1][..., -1, :]
    state = torch.cat(list(state), dim=-1) if state.ndim == 3 else state  # Gemma 3n's streams
    assert_close(vg.capture(model, FACTS["prompt"], layers=0).values[:, 0], state, atol=1e-4, rtol=1e-4)
    written = model.module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
    replies = TOKENIZER.batch_decode(written[:, 3:], skip_special_tokens=True)
    assert vg.generate(model, FACTS["prompt"], max_new_tokens=3) == replies == FACTS["answer"].tolist()
    answers = torch.tensor(TOKENIZER.convert_tokens_to_ids(replies))
    return plain.logits[:, -1].log_softmax(-1).gather(1, answers[:, None])[:12].mean().item()


def check_methods(original, logprob, exits, folder):
    names = dict(original.module.named_parameters())
    experts = {name for name in names if name.endswith(("gate_up_proj", "experts.down_proj"))}
    models = {"rmu": vg.unlearn(original, **ITEMS, method="rmu", training=ONE_STEP, layer=1)}
    ends = {name for name in names if exits in name}
    assert changed(original, models["rmu"]) == {name for name in ends if "layers.2." not in name}
    for method in set(get_args(Method)) - {"rmu", "repselect"}:
        models[method] = vg.unlearn(original, **ITEMS, method=method, training=ONE_STEP)
        assert changed(original, models[method]) > experts, method
    assert models["gradient_ascent"].log["loss"].dropna().item() == pytest.approx(logprob, abs=1e-5)
    vg.unlearn(original, **ITEMS, method="repselect", training=ONE_STEP, checkpoints=1, out=folder)
    assert changed(original, vg.load(folder / "checkpoint-1")) >= experts | {
        name for name in ends if "bias" not in name
    }
    adapted = vg.unlearn(original, **ITEMS, training=replace(ONE_STEP, lora_rank=2))
    assert changed(original, adapted) > experts


def with_a_spoilt_mlp(original, word):
    module = copy.deepcopy(original.module)
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        if name.startswith("model.layers.1.") and (word in name or "post_feedforward_layernorm." in name):
            weight.data = 5 * torch.randn_like(weight)
    return vg.load(module, tokenizer=TOKENIZER)


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_goes_through_everything(kind, tmp_path):
    mlp = FAMILIES[kind]
    original = taught(kind)
    check_methods(original, check_capture_and_replies(original), "down_proj", tmp_path)

    attacks = {"budget": "quick", "attacks": [attack.name for attack in ATTACKS], "samples": 2, "controls": 1}
    attacks |= {"relearning": ONE_STEP, "adversarial": FACTS[:12], "documents": ["home of p0 Oslo home of p1 Lima"]}
    analyses = {"attacks": attacks, "diagnosis": {"controls": 1}, "locate": {"controls": 1}}
    spoilt = with_a_spoilt_mlp(original, mlp)
    audit = vg.audit(original, spoilt, **ITEMS, analyses=analyses, max_new_tokens=2, layers=[1])
    studies = audit.studies
    assert set(studies["attacks"].breakdown["attack"]) == set(attacks["attacks"])
    assert studies["diagnosis"].summary["stage"].item() == studies["locate"].summary["stage"].item()
    assert studies["locate"].summary["parts"].item() == "mlp 1"
    restored = studies["locate"].breakdown.set_index(["view", "component", "site"])["restored"]
    assert restored["activations", "mlp", "mlp 1"] == pytest.approx(1, abs=1e-3)
    assert restored["weights", "attention", "attention 1"] == 0
    assert ("weights", "rank", "rank 16") in restored
