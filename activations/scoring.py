"""How likely a model finds an answer."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from vestige.activations.forward.passes import Request
from vestige.activations.loading.models import Source, load
from vestige.activations.runner import run
from vestige.activations.store.shards import Store, StorePath
from vestige.activations.text.templates import Chat
from vestige.activations.text.tokens import Encoder, as_texts


def logprob(
    model: Source,
    prompts: str | Iterable[str],
    answers: str | Iterable[str],
    *,
    chat: Chat = False,
    store: StorePath | None = None,
    packing: bool = True,
    batch_tokens: int | None = None,
) -> Float[Tensor, " item"]:
    """Give each answer's log-probability after its prompt, summed over its tokens.

    No end token is scored, so it does not show whether the model would stop there. A longer answer has more terms in
    its sum, and so tends to score lower.

    Parameters
    ----------
    model
        A `Model`, or anything that `vg.load` takes.
    prompts, answers
        One text each, or as many answers as prompts. A token that spans a prompt and its answer is the answer's.
    chat
        How a prompt is written: as it is, True for the chat template, or another form in docs/models.md. A chat
        template, or one with an `{answer}` slot, joins the two as it writes a reply. Otherwise they are joined as
        they are, so one of them must bring the space between them.
    store
        A folder that keeps the scores, so that a rerun computes only those that are missing.
    packing
        Whether a prefix that several texts share is run only once. It changes the results only by rounding.
    batch_tokens
        About how many tokens are run at once. By default it follows the free memory.

    Returns
    -------
    Tensor
        A natural logarithm for each pair, on the CPU, in at least float32.

    Examples
    --------
    >>> right, wrong = vg.logprob(original, [prompt, prompt], [" place3", " place0"])
    >>> bool(right > wrong)
    True
    """
    asked = as_texts(prompts, "prompts")
    given = as_texts(answers, "answers")
    if len(asked) != len(given):
        raise ValueError(f"{len(asked)} prompts but {len(given)} answers")
    loaded = load(model)
    pairs = Encoder(loaded.tokenizer, loaded.config, chat).pairs(asked, given)
    results = run(
        loaded,
        [Request(pair.ids, scored=pair.answer_positions) for pair in pairs],
        store=Store.open(store, loaded, model),
        packing=packing,
        batch_tokens=batch_tokens,
        label="scoring",
    )
    return torch.stack([tokens.sum() for tokens in results.logprobs])
