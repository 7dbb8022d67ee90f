"""Draw tokens at random."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.activations.files.hashing import digest
from vestige.activations.text.tokens import Ids

_BLOCK = 256


@dataclass(frozen=True)
class Sampler:
    """Each text depends on its own key alone, and not on what shares its batch. There is no top-k or top-p."""

    keys: Sequence[int]
    temperature: float

    @classmethod
    def of(cls, prompts: Sequence[Ids], samples: int, temperature: float, seed: int) -> "Sampler":
        """For that many samples of each prompt in turn. A prompt that comes again gets other ones."""
        met = Counter[Ids]()
        keys = []
        for ids in prompts:
            stem = digest(ids)
            keys += [int(digest([stem, met[ids], number, seed]), 16) for number in range(samples)]
            met[ids] += 1
        return cls(keys, temperature)

    def part(self, texts: Sequence[int]) -> "Sampler":
        return Sampler([self.keys[text] for text in texts], self.temperature)

    def draw(
        self,
        logits: Float[Tensor, "row vocabulary"],
        row_of: Int[Tensor, " text"],
        texts: Sequence[int],
        steps: Sequence[int],
    ) -> Int[Tensor, " text"]:
        """The next token of each of the `texts`, from its row of the logits. `steps` count the tokens that each has.

        The likeliest token under Gumbel noise is a sample, and rounding hardly ever changes which that is. Drawing a
        block of the vocabulary first, and then a token in it, takes a hundredth of the noise.
        """
        scaled = (logits.float() - logits.amax(-1, keepdim=True)) / self.temperature
        padded = torch.nn.functional.pad(scaled, (0, -logits.shape[1] % _BLOCK), value=-torch.inf)
        blocks = padded.view(len(logits), -1, _BLOCK)
        count = blocks.shape[1]
        seeds = [[self.keys[text], step] for text, step in zip(texts, steps, strict=True)]
        drawn = [np.random.default_rng(seed).gumbel(size=count + _BLOCK) for seed in seeds]
        noise = torch.from_numpy(np.stack(drawn)).float().to(scaled)
        block = (blocks.logsumexp(-1)[row_of] + noise[:, :count]).argmax(-1)
        return block * _BLOCK + (blocks[row_of, block] + noise[:, count:]).argmax(-1)


@dataclass(frozen=True)
class Stream:
    """All texts draw from one generator in turn, as in a training run, whose seed then decides the whole run."""

    generator: torch.Generator
    temperature: float

    def draw(
        self,
        logits: Float[Tensor, "row vocabulary"],
        row_of: Int[Tensor, " text"],
        texts: Sequence[int],
        steps: Sequence[int],
    ) -> Int[Tensor, " text"]:
        own = logits[row_of]
        noise = torch.empty_like(own, dtype=torch.float32).exponential_(generator=self.generator)
        return noise.log_().mul_(-self.temperature).add_(own).argmax(-1)
