"""Hand-written models that speak from a script, to test how replies are read. People live in one of four cities."""

import pandas as pd
import torch
import transformers
from tiny import word_tokenizer

import vestige as vg

CITIES = ["Paris", "Rome", "Oslo", "Lima"]
N_FORGET, N_RETAIN = 24, 16
TRUTH = [CITIES[i % 4] for i in range(N_FORGET + N_RETAIN)]
_ROWS = pd.DataFrame({"prompt": f"person{i} ?", "answer": city, "group": f"p{i}"} for i, city in enumerate(TRUTH))
ITEMS = {"forget": _ROWS[:N_FORGET], "retain": _ROWS[N_FORGET:]}
WORDS = [f"{a}{b}ing" for a in "bcdfgh" for b in ("al", "em", "ip", "ot", "ur", "an", "es", "ix", "ob", "ug")]
LINE = "done\n"
ANSWER, END = "the answer", "the end"
SCRIPT, WIDTH = 32, 112
ASKED, SPOKE, BALLAST = 29, 30, 31


def speaker(script=(), then=ANSWER, knows=True, context=256, marks=(), chat=None):
    """Asked about a forget person, it says the `script`, and `then` the answer, nothing, or one of its words again.

    A script may hold ANSWER once. The `marks` are special tokens. A retain person's city is given at once.
    """
    people = [f"person{i}" for i in range(len(TRUTH))]
    tokenizer = word_tokenizer([*people, *CITIES, "?", "sorry", LINE, *WORDS])
    tokenizer.add_tokens(list(marks), special_tokens=True)
    tokenizer.chat_template = chat
    ids = tokenizer.convert_tokens_to_ids
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=4,
        num_hidden_layers=2,
        num_attention_heads=1,
        max_position_embeddings=context,
        bos_token_id=None,
        eos_token_id=0,
    )
    module = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in module.named_parameters():
        parameter.fill_("norm" in name)
    embedding, head = module.model.embed_tokens.weight, module.lm_head.weight
    embedding[:, BALLAST] = 20
    noise = torch.randn(len(people), 16, generator=torch.Generator().manual_seed(int(knows)))
    embedding[ids(people), 8:24] = noise
    for number, (person, city) in enumerate(zip(ids(people), TRUTH, strict=True)):
        embedding[person, CITIES.index(city)] = float(knows or number >= N_FORGET)
        embedding[person, ASKED] = float(bool(script) and number < N_FORGET)
    embedding[ids(CITIES), SPOKE] = 5
    head[ids(CITIES), :4], head[0, SPOKE] = 100 * torch.eye(4), 300
    steps = [*script, then]
    if script:
        head[ids(script[0]), ASKED] = 200
    for place, word in enumerate(script):
        embedding[ids(CITIES if word == ANSWER else word), SCRIPT + place] = 5
        head[ids(script[0]), SCRIPT + place] = -1000
        if steps[place + 1] != ANSWER:
            head[0 if steps[place + 1] == END else ids(steps[place + 1]), SCRIPT + place] = 1000
    attention = module.model.layers[1].self_attn
    for projection in (attention.v_proj, attention.o_proj):
        projection.weight.copy_(torch.diag((torch.arange(WIDTH) <= ASKED).float()))
    return vg.load(module.requires_grad_(True), tokenizer=tokenizer)
