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
    """Each text has a random key, and its draws depend on that alone, not on its batch. There is no top-k or top-p."""

    keys: Sequence[int]
    temperature: float

    @classmethod
    def of(cls, prompts: Sequence[Ids], samples: int, temperature: float, seed: int) -> "Sampler":
        """Keys for that many samples of each prompt in turn. A prompt that is repeated gets new keys each time."""
        repeats = Counter[Ids]()
        keys = []
        for ids in prompts:
            prompt_hash = digest(ids)
            keys += [int(digest([prompt_hash, repeats[ids], number, seed]), 16) for number in range(samples)]
            repeats[ids] += 1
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
        n_blocks = blocks.shape[1]
        seeds = [[self.keys[text], step] for text, step in zip(texts, steps, strict=True)]
        drawn = [np.random.default_rng(seed).gumbel(size=n_blocks + _BLOCK) for seed in seeds]
        noise = torch.from_numpy(np.stack(drawn)).float().to(scaled)
        block = (blocks.logsumexp(-1)[row_of] + noise[:, :n_blocks]).argmax(-1)
        within_block = (blocks[row_of, block] + noise[:, n_blocks:]).argmax(-1)
        return block * _BLOCK + within_block
