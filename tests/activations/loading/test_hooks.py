"""A user's hook is part of the model: it is run as transformers runs it, kept by copies, and never cached."""

import functools

import peft
import pytest
import tiny
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import vestige as vg
from vestige.activations.interventions.quantise import quantised
from vestige.activations.loading.backends import plain_copy
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.store.fingerprint import fingerprint

TEXTS = ["The cat sat", "The cat", "The dog sat", "The cat sat on the old"]
CLOSE = {"atol": 1e-4, "rtol": 0}
ROWS = [{"prompt": "a", "answer": "b"}]


def after_a_block(module):
    module.model.layers[1].register_forward_hook(lambda _, __, out: out.flip(-1))


def in_place(module):
    @torch.no_grad()
    def hook(_, __, out):
        out[..., :8] = 0

    module.model.layers[0].mlp.down_proj.register_forward_hook(hook)


def by_position(module):
    module.model.layers[1].register_forward_pre_hook(
        lambda _, args: (args[0] * torch.arange(args[0].shape[1])[:, None],)
    )


def by_row(module):
    module.model.layers[0].register_forward_hook(lambda _, __, out: out + out[:, :1])


def on_the_head_by_token(module):
    seen = {}
    module.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(ids=args[0]))
    module.lm_head.register_forward_hook(lambda _, __, out: out.scatter(2, seen["ids"][..., None] + 1, 9.0))


def on_the_input(module):
    def hook(_, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"] // 2}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def replaced_forward(module):
    old = module.model.layers[1].mlp.forward
    module.model.layers[1].mlp.forward = functools.wraps(old)(lambda states: -old(states))


def library_function(module):
    module.model.layers[1].mlp.forward = torch.zeros_like


def replaced_class(module):
    class Muted(type(module.model.layers[1].mlp)):
        def forward(self, states):
            return 0 * super().forward(states)

    module.model.layers[1].mlp.__class__ = Muted


def through_accelerate(module):
    class Flip(ModelHook):
        def post_forward(self, _, output):
            return output.flip(-1)

    add_hook_to_module(module.model.layers[1], Flip())


KINDS = [after_a_block, in_place, by_position, by_row, on_the_head_by_token, on_the_input, replaced_forward]
every_kind = pytest.mark.parametrize("install", [*KINDS, library_function, replaced_class, through_accelerate])


def hooked(install):
    model = tiny.fresh()
    install(model.module)
    return model


@torch.no_grad()
def plain_logprobs(module):
    found = []
    for text in TEXTS:
        ids = torch.tensor([tiny.shared().tokenizer(text + "!")["input_ids"]])
        found.append(module(input_ids=ids).logits[0, -2].log_softmax(-1)[ids[0, -1]].float())
    return torch.stack(found)


def logprobs(model, **options):
    return vg.logprob(model, TEXTS, ["!"] * len(TEXTS), **options)


@every_kind
def test_a_hooked_model_is_run_as_transformers_runs_it_and_never_cached(install, tmp_path):
    plain, model = logprobs(tiny.shared(), store=tmp_path), hooked(install)
    files = sorted(tmp_path.rglob("*"))
    assert_close(logprobs(model, store=tmp_path), plain_logprobs(model.module), **CLOSE)
    assert not plain.allclose(plain_logprobs(model.module), atol=1e-2)
    replies = vg.generate(model, TEXTS, max_new_tokens=3, store=tmp_path)
    for text, reply in zip(TEXTS, replies, strict=True):
        ids = torch.tensor([model.tokenizer(text)["input_ids"]])
        new = model.module.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, logits_to_keep=0
        )
        assert reply == model.tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)
    assert sorted(tmp_path.rglob("*")) == files


@every_kind
def test_copies_keep_the_hook(install):
    model = hooked(install)
    expected = plain_logprobs(model.module)
    assert_close(logprobs(vg.load(model, dtype="float64")).float(), expected, **CLOSE)
    rounded = quantised(tiny.shared(), 4)
    install(rounded.module)
    assert_close(logprobs(quantised(model, 4)), plain_logprobs(rounded.module), **CLOSE)
    for rank in (None, 2):
        still = vg.teach(model, ROWS, training=vg.Training(epochs=1, learning_rate=1e-12, lora_rank=rank))
        assert_close(logprobs(still), expected, **CLOSE)
    assert all(weight.grad is None for weight in model.module.parameters())


def test_a_state_is_read_after_the_hook_and_patched_from_after_it():
    plain = vg.capture(tiny.shared(), TEXTS, layers=1).values
    assert_close(vg.capture(hooked(after_a_block), TEXTS, layers=1).values, plain.flip(-1), **CLOSE)
    for source in map(hooked, (after_a_block, on_the_input, by_position)):
        with vg.patch(tiny.shared(), source, layers=2):
            assert_close(logprobs(tiny.shared()), plain_logprobs(source.module), **CLOSE)


def test_a_hook_on_an_adapter_outlasts_the_merge():
    adapted = peft.get_peft_model(
        tiny.fresh().module, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    assert not is_hooked(adapted)
    adapted.base_model.model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, out: out.flip(-1))
    assert_close(plain_logprobs(plain_copy(adapted.eval())), plain_logprobs(adapted), **CLOSE)


def test_a_global_hook_is_seen_and_a_copy_that_would_lose_it_is_refused(tmp_path):
    model = tiny.fresh()
    plain, identity = logprobs(model, store=tmp_path), fingerprint(model)
    with register_module_forward_hook(lambda part, _, out: out.flip(-1) if part is model.layout.blocks[1] else None):
        assert_close(logprobs(model, store=tmp_path), plain_logprobs(hooked(after_a_block).module), **CLOSE)
        with pytest.raises(ValueError, match="do not carry over"):
            quantised(model, 8)
    assert fingerprint(model) == identity
    assert logprobs(model, store=tmp_path).equal(plain)


def test_a_hook_on_a_wrapper_that_is_not_run_is_refused():
    wrapped = torch.nn.DataParallel(tiny.fresh().module)
    wrapped.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="on the model inside"):
        vg.load(wrapped, tokenizer=tiny.shared().tokenizer)


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_the_libraries_own_hooks_are_not_the_users(kind):
    model = tiny.fresh(kind)
    identity = fingerprint(model)
    model.module(input_ids=torch.tensor([[3, 4]]), output_hidden_states=True)
    model.module.enable_input_require_grads()
    add_hook_to_module(model.layout.blocks[0], ModelHook())
    model.module.forward = torch.compile(model.module.forward, backend="eager")
    assert fingerprint(model) == identity


@pytest.mark.parametrize("backend", ["transformer_lens", "nnsight"])
@pytest.mark.parametrize("kind", ["llama", "opt"])
def test_a_backend_is_cached(kind, backend, tmp_path):
    pytest.importorskip(backend)
    model = vg.load(tiny.shared(kind), backend=backend)
    logprobs(model, store=tmp_path)
    assert list(tmp_path.rglob("*.safetensors"))
    assert fingerprint(model) == fingerprint(model)


@pytest.mark.parametrize("backend", ["transformer_lens", "nnsight"])
def test_a_backend_keeps_a_hook(backend):
    pytest.importorskip(backend)
    for model in map(hooked, (after_a_block, replaced_forward)):
        wrapped = vg.load(model, backend=backend)
        assert is_hooked(wrapped.module)
        assert_close(logprobs(wrapped), plain_logprobs(model.module), **CLOSE)


def test_a_transformer_lens_hook(tmp_path):
    pytest.importorskip("transformer_lens")
    model = vg.load(tiny.shared(), backend="transformer_lens")
    plain, expected = logprobs(model, store=tmp_path), plain_logprobs(hooked(after_a_block).module)
    model.wrapper.add_hook("blocks.1.hook_resid_post", lambda states, hook: states.flip(-1))
    assert_close(logprobs(model, store=tmp_path), expected, **CLOSE)
    assert_close(logprobs(quantised(model, 4)), logprobs(quantised(hooked(after_a_block), 4)), **CLOSE)
    training = vg.Training(epochs=2, learning_rate=1e-2, weights="mlp")
    taught = [logprobs(vg.teach(one, ROWS, training=training)) for one in (model, hooked(after_a_block))]
    assert_close(*taught, atol=1e-2, rtol=0)
    model.wrapper.reset_hooks()
    assert not is_hooked(model.module)
    assert logprobs(model, store=tmp_path).equal(plain)


def test_a_training_folder_is_never_taken_for_a_hooked_run(tmp_path):
    vg.teach(tiny.shared(), ROWS, out=tmp_path / "plain")
    with pytest.warns(UserWarning, match="without the hooks"), pytest.raises(FileExistsError, match="another 'start'"):
        vg.teach(hooked(after_a_block), ROWS, out=tmp_path / "plain")
