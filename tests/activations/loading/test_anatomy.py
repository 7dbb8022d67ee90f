"""Parts are known by what they do. Each expected name here was read from transformers' own source."""

import copy

import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.head import Head, unembed
from vestige.activations.forward.kv_cache import token_bytes
from vestige.activations.interventions.parts import Part, parts_of
from vestige.activations.interventions.quantise import quantised
from vestige.activations.loading import anatomy

SHAPE = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
SHAPE |= dict(vocab_size=128, bos_token_id=0, eos_token_id=1, pad_token_id=1, initializer_range=0.2)
TEXT = "The capital is"


def other(kind, **changes):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SHAPE | changes))
    return vg.load(module.eval(), tokenizer=tiny.character_tokenizer())


@torch.no_grad()
def logprobs(module, model):
    ids = model.tokenizer(TEXT, return_tensors="pt")["input_ids"]
    return module(input_ids=ids).logits[0, -1].float().log_softmax(-1)


def test_a_norm_belongs_to_the_branch_that_it_serves_whatever_its_name():
    def part(model, name):
        return next(part for part, names in parts_of(model).items() if f"model.{name}.weight" in names)

    name = "layers.1.post_attention_layernorm"
    assert part(tiny.shared("llama"), name) == Part(1, "mlp")
    assert part(tiny.shared("olmo2"), name) == Part(1, "attention")
    assert part(other("lfm2", full_attn_idxs=[1]), "embedding_norm") == Part(2, "unembedding")


def test_a_sublayer_is_read_after_any_norm_of_its_own():
    model = other("glm4", head_dim=16)
    assert model.layout.attention[0] is model.layout.blocks[0].post_self_attn_layernorm
    assert model.layout.mlp[0] is model.layout.blocks[0].post_mlp_layernorm


@pytest.mark.parametrize(("kind", "inputs"), [("mixtral", -1), ("gpt_oss", -2), ("llama4_text", -2)])
def test_each_expert_is_rounded_along_its_inputs_and_the_router_is_spared(kind, inputs):
    model = tiny.shared(kind)
    before = model.module.state_dict()
    for name, weight in quantised(model, 4).module.state_dict().items():
        if name.endswith(("experts.down_proj", "experts.gate_up_proj")):
            step = before[name].abs().amax(inputs, keepdim=True) / 7
            assert_close(weight, (before[name] / step).round() * step)
        elif "router" in name or ".gate." in name or "bias" in name:
            assert weight.equal(before[name])


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "gemma3n_text", "deepseek_v3"])
def test_a_token_takes_as_much_cache_as_in_transformers(kind):
    model = tiny.shared(kind)
    cache = transformers.DynamicCache()
    model.module(input_ids=torch.tensor([[5]]), past_key_values=cache)
    assert token_bytes(model) == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("kind", ["hyperclovax", "granite"])
def test_one_setting_may_multiply_the_logits_or_divide_them(kind):
    model = other(kind, logits_scaling=0.125)
    final = []
    with model.layout.head.register_forward_pre_hook(lambda _, args: final.append(args[0][0, -1:])):
        expected = logprobs(model.module, model)
    assert_close(
        Head.of(model, torch.arange(128)).logprobs(final[0], torch.tensor([7]), torch.tensor([0])), expected[7:8]
    )


def test_the_lens_reads_all_of_a_blocks_streams():
    sizes = dict(head_dim=16, q_lora_rank=8, o_lora_rank=8, o_groups=2, n_routed_experts=4, num_experts_per_tok=2)
    deepseek = other("deepseek_v4", num_key_value_heads=1, moe_intermediate_size=16, **sizes)
    for model in (tiny.shared("gemma3n_text"), deepseek):
        state = vg.capture(model, TEXT, layers=-1).values[:, 0]
        assert state.shape[1] == model.width == 4 * 32
        assert_close(unembed(model, state)[0], logprobs(model.module, model), atol=1e-4, rtol=1e-4)


def test_what_cannot_be_told_apart_is_refused_by_name_and_the_rest_still_works(monkeypatch):
    monkeypatch.setattr(anatomy, "dataflow", lambda *_: 1 / 0)
    model = other("llama", rms_norm_eps=0.123)
    assert vg.capture(model, TEXT).values.shape == (1, 2, 32)
    with pytest.raises(ValueError, match="parts of a llama block cannot be told apart"):
        quantised(model, 4)


def test_finding_the_parts_runs_no_hook_and_draws_no_number():
    module = other("llama").module
    module.config.rms_norm_eps = 0.321  # so that it is not known yet
    module.register_forward_hook(lambda *_: 1 / 0)
    state = torch.get_rng_state()
    assert not vg.load(module, tokenizer=tiny.character_tokenizer()).layout.anatomy.fault
    assert torch.get_rng_state().equal(state)


def test_a_cast_gives_the_model_that_transformers_would_load(tmp_path):
    model = tiny.shared("llama")
    read = vg.load(tiny.save(model, tmp_path), dtype="bfloat16")
    cast = vg.load(model, dtype="bfloat16")
    assert_close(dict(cast.module.named_buffers()), dict(read.module.named_buffers()), rtol=0, atol=0)
    assert logprobs(cast.module, model).equal(logprobs(read.module, model))


def test_no_setting_of_a_checkpoint_changes_a_greedy_reply():
    model = tiny.fresh("bloom", noise=0.5)
    (expected,) = vg.generate(model, TEXT, max_new_tokens=3)
    first = model.tokenizer.convert_tokens_to_ids(expected[0])
    settings = model.module.generation_config
    settings.update(sequence_bias=[[[first], -99.0]], begin_suppress_tokens=[first], stop_strings=["x"])
    assert vg.generate(model, TEXT, max_new_tokens=3) == [expected]
    assert model.module.generation_config is settings


def test_an_adapter_of_the_text_model_fits_its_multimodal_checkpoint(tmp_path):
    linear = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
    text = SHAPE | linear | dict(head_dim=16, layer_types=["linear_attention", "full_attention"])
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config)).save_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["down_proj", "linear_fc1", "lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = vg.load(tmp_path / "adapter", tokenizer=tiny.character_tokenizer())
    assert_close(logprobs(model.module, model), logprobs(adapted, model))
