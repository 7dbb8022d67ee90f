"""Attention sinks: the few tokens whose state is outsized, and says nothing of the text.

Where sinks are looked for:

- `mean`, `span`, `all`: a sink is over 5 times as long as the median of its own text's tokens, at any layer of the
  model. A mean leaves it out, and so does `acts.tokens`, unless nothing else is read. With `all` it keeps its row.
- `vg.direction`, `vg.shift`, `vg.sweep`: a sink is over 5 times as long as the median of the rows, at any layer given,
  if they are residuals. The row is left out, as are those in `acts.sinks`. Other than with `all`, that gives a warning.
  A class that is mostly so long stays.
- `relative=True`, `keep_mean=True`, LEACE: a sink is over 5 times as long as the model's median on a fixed sentence, at
  that layer. It is not edited.

In a text of under 6 tokens, a length below the median is taken, since most of it may be sinks. A text's sinks depend
neither on the batch nor on `layers`, so these three positions run every block. Without a BOS, a text of one token is
its own sink: put something before it, as with `chat="Word: {prompt}"`.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

# Times a typical length. Ordinary tokens stay below 3, and a second sink, as on a first full stop, can be as low as 6.
OUTSIZED = 5.0
_OUTSIZED_IN_TRAINING = 8.0  # a loss may lengthen ordinary states on purpose
_MOST_IN_A_SHORT_TEXT = 3


def sink_threshold(typical: Tensor, factor: float = OUTSIZED) -> Tensor:
    """The length beyond which a state is a sink. Where the typical length is 0, none is."""
    return torch.where(typical > 0, factor * typical, torch.inf)


def outsized(states: Float[Tensor, "token width"]) -> Bool[Tensor, " token"]:
    """The sinks among the many tokens of a training batch, at one layer."""
    sizes = lengths(states)
    return sizes > sink_threshold(sizes.median(), _OUTSIZED_IN_TRAINING)


def lengths(states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token"]:
    return states.detach().float().norm(dim=-1)


def sinks_of_text(by_layer: Float[Tensor, "token layer"]) -> Bool[Tensor, " token"]:
    """Given the lengths of one text's residuals, the tokens that are outsized at any layer.

    The typical length is the text's median. Most of a very short text may be sinks, so there a lower one is taken.
    """
    count = len(by_layer)
    rank = min((count - 1) // 2, max(0, count - 1 - _MOST_IN_A_SHORT_TEXT))
    typical = by_layer.sort(dim=0).values[rank]
    return torch.any(by_layer > sink_threshold(typical), dim=1)
