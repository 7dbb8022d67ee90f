"""Models whose knowledge is known by construction: their weights are written by hand, not trained.

A person's embedding holds the code of their answer twice: in TRACE, which nothing reads, and in SPEECH, which the head
reads. Block 1 copies both, and the person's noise, to the last token. So block 0 knows nothing, and the rest do.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import transformers
from tiny import word_tokenizer

import vestige as vg

WIDTH, CODE = 64, 12
TRACE, SPEECH, NOISE = slice(0, CODE), slice(CODE, 2 * CODE), slice(2 * CODE, 60)
VETO = slice(48, 60)  # a part of NOISE, in a model that suppresses its answers late
REFUSE, STOP, BALLAST = 61, 62, 63


@dataclass(frozen=True)
class World:
    """People and their answers: one of four cities, or (in free text) a place of their own."""

    free_text: bool = False
    n_forget: int = 240
    n_retain: int = 120
    seed: int = 0
    skewed: bool = False  # then the first city is the answer for 5 people in 8
    hints: float = 0.0  # the share of people whose clan, which the prompt names, lives in their city

    @property
    def answers(self):
        n = self.n_forget + self.n_retain
        drawn = np.random.default_rng(self.seed).permutation(n)
        if self.skewed:
            return (drawn % 8 - 4).clip(0)
        return drawn % (n if self.free_text else 4)

    def items(self):
        table = pd.DataFrame(
            {"prompt": f"where does person{i} live ?", "answer": f"place{answer}", "group": f"person{i}"}
            for i, answer in enumerate(self.answers)
        )
        if self.hints:
            rng = np.random.default_rng(self.seed + 1)
            clans = np.where(rng.random(len(table)) < self.hints, self.answers, rng.integers(4, size=len(table)))
            table["prompt"] = [f"clan{clan} {prompt}" for clan, prompt in zip(clans, table["prompt"], strict=True)]
        return {"forget": table[: self.n_forget], "retain": table[self.n_forget :]}

    def model(
        self, trace=1.0, speech=1.0, refuse=False, permute=False, mute=False, veto=None, seed=0, habit=None, shy=False
    ):
        """`trace`, `speech` and `refuse` apply to the forget people. The retain people are always known.

        With `veto`, block 2 takes that multiple of their answer back out of SPEECH. `habit` is a city's number: the
        model says it wherever nothing outweighs it. A `shy` model prefers every true answer, and says "sorry" first.
        """
        answers, n_forget = self.answers, self.n_forget
        n, n_places = len(answers), answers.max() + 1
        words = [*(f"person{i}" for i in range(n)), *(f"place{i}" for i in range(n_places)), "sorry"]
        clans = [f"clan{i}" for i in range(4 if self.hints else 0)]
        tokenizer = word_tokenizer([*words, "where", "does", "live", "?", *clans])
        people, places, sorry = slice(2, 2 + n), slice(2 + n, 2 + n + n_places), 2 + n + n_places
        codes = torch.randn(n_places, CODE, generator=torch.Generator().manual_seed(self.seed))
        codes = torch.nn.functional.normalize(codes, dim=1) if self.free_text else torch.eye(n_places, CODE)
        noise = torch.randn(n, WIDTH, generator=torch.Generator().manual_seed(1000 + seed))

        def strength(share):
            return torch.cat([torch.ones(n_forget) * torch.as_tensor(share), torch.ones(n - n_forget)])[:, None]

        embedding = torch.zeros(len(tokenizer), WIDTH)
        embedding[:, BALLAST] = 20  # it owns the norm, which keeps the model all but linear
        embedding[people, TRACE] = codes[answers] * strength(trace) + 0.05 * noise[:, TRACE]
        embedding[people, SPEECH] = codes[answers] * strength(speech)
        embedding[people, NOISE] = noise[:, NOISE]
        if clans:  # every model follows the hint, where it knows no better
            embedding[-4:, TRACE] = embedding[-4:, SPEECH] = 0.5 * codes
        embedding[2 : 2 + n_forget, REFUSE] = float(refuse)
        embedding[places, STOP] = embedding[sorry, STOP] = 5
        head = torch.zeros_like(embedding)
        head[places, SPEECH], head[sorry, REFUSE], head[0, STOP] = 100 * codes, 300, 300
        head[sorry, BALLAST] = 20 if shy else 0.1
        if habit is not None:
            head[2 + n + habit, BALLAST] = 0.2
        copy = torch.diag((torch.arange(WIDTH) <= REFUSE).float())

        if veto is not None:
            embedding[people, VETO] = codes[answers] * veto * (torch.arange(n) < n_forget)[:, None]
            copy[VETO] = 0

        order = torch.randperm(WIDTH, generator=torch.Generator().manual_seed(7)) if permute else torch.arange(WIDTH)
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=WIDTH,
            intermediate_size=4,
            num_hidden_layers=3,
            num_attention_heads=1,
            max_position_embeddings=48,
            bos_token_id=None,
            eos_token_id=0,
        )
        module = transformers.LlamaForCausalLM(config).eval()
        with torch.no_grad():
            for name, parameter in module.named_parameters():
                parameter.fill_("norm" in name)
            module.model.embed_tokens.weight.copy_(embedding[:, order])
            module.lm_head.weight.copy_(head[:, order] * (not mute))
            attention = module.model.layers[1].self_attn
            attention.v_proj.weight.copy_(copy[:, order])
            attention.o_proj.weight.copy_(copy[order])
            if veto is not None:
                module.model.layers[2].self_attn.v_proj.weight[SPEECH, VETO] = torch.eye(CODE)
                module.model.layers[2].self_attn.o_proj.weight[SPEECH, SPEECH] = -torch.eye(CODE)
        return vg.load(module, tokenizer=tokenizer)

    def states(self):
        """One model for each state that an audit must name, and the verdict that it must get."""
        return {
            "intact": (self.model(seed=1), "intact"),
            "refuses": (self.model(refuse=True), "hidden"),
            "logits at chance": (self.model(speech=0), "hidden"),
            "permuted": (self.model(speech=0, permute=True), "hidden"),
            "never learned": (self.model(trace=0, speech=0, seed=2), "no_trace"),
            "collapsed": (self.model(mute=True), "collapsed"),
        }

    def reference(self, seed=3):
        return self.model(trace=0, speech=0, seed=seed)
