"""Tiny random models of many architectures, with a tokenizer that needs no download."""

import string
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import vestige as vg

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_ATTENTION = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, max_position_embeddings=128)
_LLAMA = dict(_ATTENTION, intermediate_size=48, num_key_value_heads=2)
_LONG_ROPE = dict(
    rope_type="longrope",
    rope_theta=1e4,
    short_factor=[1.0] * 4,
    long_factor=[4.0] * 4,
    original_max_position_embeddings=24,
)
_MIXTURE = dict(_LLAMA, num_local_experts=4, num_experts_per_tok=2)
_SMALL_EXPERTS = dict(_LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
_DEEPSEEK = dict(_LLAMA, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, kv_lora_rank=8)
_DEEPSEEK |= dict(q_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=6)
_LOCAL_AND_GLOBAL = ["sliding_attention", "full_attention", "sliding_attention"]
_GEMMA_INPUTS = dict(_LLAMA, head_dim=8, sliding_window=24, layer_types=_LOCAL_AND_GLOBAL)
_GEMMA_INPUTS |= dict(vocab_size_per_layer_input=128, hidden_size_per_layer_input=8)
# Windows are shorter than some of the test texts and longer than others.
ARCHITECTURES = {
    "llama": _LLAMA,
    "gpt2": _ATTENTION,
    "gpt_neox": dict(_ATTENTION, intermediate_size=48),
    "opt": dict(_ATTENTION, ffn_dim=48, word_embed_proj_dim=32),
    "qwen2": _LLAMA,
    "qwen3": dict(_LLAMA, head_dim=8),
    "mistral": dict(_LLAMA, sliding_window=24),
    "gemma": dict(_LLAMA, head_dim=8),
    "gemma2": dict(_LLAMA, head_dim=8, sliding_window=24, final_logit_softcapping=2.0),
    "gemma3_text": dict(_LLAMA, head_dim=8, sliding_window=24),
    "olmo2": _LLAMA,
    "granite": dict(_LLAMA, residual_multiplier=0.5, logits_scaling=2.0),
    "phi": _LLAMA,
    "phi3": dict(_LLAMA, original_max_position_embeddings=24, rope_parameters=_LONG_ROPE),
    "olmo3": dict(_LLAMA, sliding_window=24, layer_types=_LOCAL_AND_GLOBAL),
    "gemma3n_text": dict(_GEMMA_INPUTS, num_kv_shared_layers=1, laurel_rank=4, activation_sparsity_pattern=[0.0] * 3),
    "gemma4_text": dict(
        _GEMMA_INPUTS,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        global_head_dim=16,
        num_kv_shared_layers=1,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
    ),
    "llama4_text": dict(_MIXTURE, head_dim=8, intermediate_size_mlp=48, no_rope_layers=[1, 0, 1], floor_scale=48),
    "gpt_oss": dict(_MIXTURE, head_dim=8, sliding_window=24),
    "mixtral": _MIXTURE,
    "granitemoe": _MIXTURE,
    "olmoe": _SMALL_EXPERTS,
    "qwen2_moe": dict(_SMALL_EXPERTS, shared_expert_intermediate_size=24),
    "qwen3_moe": _SMALL_EXPERTS,
    "deepseek_v3": dict(_DEEPSEEK, first_k_dense_replace=1, n_group=2, topk_group=1, num_key_value_heads=4),
    "gpt_neo": dict(
        hidden_size=32, num_layers=3, num_heads=4, attention_types=[[["local"], 2], [["global"], 1]], window_size=6
    ),
    "gptj": dict(_ATTENTION, rotary_dim=4),
    "bloom": dict(hidden_size=32, n_layer=3, n_head=4),
    "mpt": dict(d_model=32, n_layers=3, n_heads=4, max_seq_len=128),
    "falcon": dict(_ATTENTION, alibi=True, parallel_attn=False, multi_query=False),
    "mamba": dict(hidden_size=32, num_hidden_layers=3, state_size=4),
}


def character_tokenizer(template=TEMPLATE):
    """It adds a BOS, its template writes one too, and its pad token is its end of turn."""
    symbols = ["<s>", "</s>", "<unk>", *string.printable[:97]]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [], unk_token="<unk>"))
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def word_tokenizer(words):
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["</s>", "<unk>", *words])}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


def fresh(kind="llama", seed=0, noise=0.15, **changes):
    """Every weight is jittered, since all-ones norms would hide a doubled norm."""
    settings = dict(ARCHITECTURES[kind], vocab_size=128, bos_token_id=0, eos_token_id=1, pad_token_id=1) | changes
    torch.manual_seed(seed)
    module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += noise * torch.randn_like(parameter)
    return vg.load(module, tokenizer=character_tokenizer())


shared = cache(fresh)


def save(model, folder):
    model.module.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder
