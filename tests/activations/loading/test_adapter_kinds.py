import json
from functools import partial

import peft
import pytest
import torch

import vestige as vg
from tests import tiny
from vestige.activations.loading.checkpoints import Checkpoint

VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
LAYERS = {"task_type": "CAUSAL_LM", "target_modules": ["v_proj"]}
REFUSED = {
    "prompt tuning": partial(peft.PromptTuningConfig, **VIRTUAL),
    "prefix tuning": partial(peft.PrefixTuningConfig, **VIRTUAL),
    "P-tuning": partial(peft.PromptEncoderConfig, **VIRTUAL, encoder_hidden_size=4),
    "aLoRA": partial(peft.LoraConfig, **LAYERS, alora_invocation_tokens=[3]),
    "Poly": partial(peft.PolyConfig, **LAYERS),
    "adaption prompt": partial(peft.AdaptionPromptConfig, task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", REFUSED)
def test_an_adapter_that_depends_on_the_row_or_the_position_is_refused_by_name(kind, tmp_path):
    model = tiny.fresh()
    settings = REFUSED[kind]()
    settings.save_pretrained(tmp_path)  # it is refused before its base or its weights are looked for
    adapted = peft.get_peft_model(model.module, settings)
    inside = [] if settings.is_prompt_learning else [model.module]
    for source in (tmp_path, adapted, *inside):
        with pytest.raises(ValueError, match=kind):
            vg.load(source, tokenizer=model.tokenizer)


@pytest.mark.parametrize("kind", ["XLORA", "CPT", "LILY", "SHADOW", "CARTRIDGE", "NOT_YET_INVENTED"])
def test_so_is_a_folder_of_any_kind_that_is_not_known_to_treat_tokens_alike(kind, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": kind, "base_model_name_or_path": "/gone"}))
    with pytest.raises(ValueError, match=kind):
        vg.load(tmp_path)


def test_a_mixed_batch_is_refused_and_one_adapter_for_all_rows_is_scored_as_by_peft():
    model = tiny.fresh()
    adapted = peft.get_peft_model(model.module, peft.LoraConfig(**LAYERS, init_lora_weights=False)).eval()
    ids = torch.tensor([[3, 4, 5]])
    prompt, answer = model.tokenizer.decode(ids[0, :2]), " " + model.tokenizer.decode(ids[0, 2:])
    ids = torch.tensor([model.tokenizer(prompt + answer)["input_ids"]])
    start = len(model.tokenizer(prompt)["input_ids"])
    logprobs = adapted(input_ids=ids).logits[0, start - 1 : -1].log_softmax(-1)
    expected = logprobs.gather(1, ids[0, start:, None]).sum().item()
    loaded = vg.load(adapted, tokenizer=model.tokenizer)
    assert vg.logprob(loaded, prompt, answer).item() == pytest.approx(expected, abs=1e-4)
    adapted.forward = partial(adapted.forward, adapter_names=["default", "__base__"])
    with pytest.raises(ValueError, match="mixed batch"):
        vg.logprob(loaded, prompt, answer)


def test_an_adapter_does_not_take_the_place_of_the_one_that_it_was_trained_on(tmp_path):
    base = tiny.save(tiny.fresh(), tmp_path / "base")
    for name, below in (("first", base), ("second", tmp_path / "first")):
        adapted = peft.get_peft_model(tiny.fresh().module, peft.LoraConfig(**LAYERS, init_lora_weights=False))
        adapted.peft_config["default"].base_model_name_or_path = str(below)
        adapted.save_pretrained(tmp_path / name, save_embedding_layers=False)
    assert vg.load(tmp_path / "first").n_layers
    with pytest.raises(ValueError, match="itself an adapter"):
        vg.load(tmp_path / "second")


@pytest.mark.parametrize(
    ("named", "given", "same"),
    [
        ("/cluster/tofu-llama", "/home/tofu-llama", True),
        ("/cluster/never-taught", "/home/tuned", False),
        ("/cluster/tuned/checkpoint-50", "/home/tuned/checkpoint-50", True),
        ("/cluster/retain/final_model", "/home/tuned/final_model", False),
        ("/cluster/tofu-llama", "lab/tofu-llama", True),
        ("lab/tofu-llama", "/home/tofu-llama", True),
        ("lab/tofu-llama", "rival/tofu-llama", False),
        ("lab/tofu-llama@step-1", "/home/tofu-llama", False),
    ],
)
def test_a_lost_base_is_known_only_by_its_name(named, given, same):
    assert Checkpoint.named(named).may_have_moved_to(given) is same
