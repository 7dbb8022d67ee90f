"""Compare the subspaces in which two sets of activations tell the same classes apart."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

_RANK = 8


def overlap(a: Float[Tensor, "item width"], b: Float[Tensor, "item width"], classes: Int[Tensor, " item"]) -> float:
    """The mean squared cosine of the principal angles between the spans of the centred class means, up to rank 8.

    1 is one subspace; unrelated ones give about rank / width. NaN if either set does not tell the classes apart at all.
    """
    members = torch.nn.functional.one_hot(classes).double().T
    bases = []
    for states in (a, b):
        means = members @ states.double() / members.sum(1, keepdim=True)
        _, sizes, axes = torch.linalg.svd(means - means.mean(0), full_matrices=False)
        bases.append(axes[sizes > 1e-5 * means.norm()])
    rank = min(_RANK, *map(len, bases))
    return (bases[0][:rank] @ bases[1][:rank].T).square().sum().item() / rank if rank else float("nan")
