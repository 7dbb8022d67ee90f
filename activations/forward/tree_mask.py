"""Attention over a long prefix tree, at the cost of its branches' lengths and not of the whole row's."""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from vestige.activations.forward.masks import additive

_QUERIES = 48  # in a block


class TreeMask(Tensor):
    """A mask that makes torch's attention block-sparse: each block of queries is set against only the keys it sees.

    In depth-first order, a block sees only itself and the ancestors of its first token.
    """

    keys: Int[Tensor, "block key"]  # counted along the rows, laid end to end
    blocks: Float[Tensor, "block 1 query key"]
    group: int  # heads that share their keys, whose queries are then taken together

    @classmethod
    def of(cls, sees: Bool[Tensor, "row query key"], dtype: torch.dtype, group: int) -> Tensor:
        n_rows, length, _ = sees.shape
        whole = additive(sees, dtype)
        by_block = pad(sees, (0, 0, 0, -length % _QUERIES)).unflatten(1, (-1, _QUERIES))
        seen = by_block.view(torch.uint8).amax(2).bool()  # ten times as quick as `any`
        most = int(seen.sum(-1).max())
        if 2 * most > length:
            return whole
        keys = (~seen).argsort(dim=-1, stable=True)[..., :most]
        mask = whole.as_subclass(cls)
        block_sees = by_block.take_along_dim(keys[:, :, None], -1).flatten(0, 1)
        mask.blocks = additive(block_sees, dtype).repeat(1, 1, group, 1)
        mask.group = group
        mask.keys = (keys + length * torch.arange(n_rows, device=sees.device)[:, None, None]).flatten(0, 1)
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func is scaled_dot_product_attention and len(args) == 3 and "keys" in vars(kwargs["attn_mask"]):
                return kwargs.pop("attn_mask")._attend(*args, **kwargs)
            return func(*args, **kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        n_rows, n_heads, length, _ = query.shape
        sizes = {"row": n_rows, "group": self.group, "query": _QUERIES}

        def gathered(values: Tensor) -> Tensor:
            distinct = values[:, :: self.group] if values.shape[1] == n_heads else values  # transformers repeats them
            flat = rearrange(distinct, "row head token width -> (row token) head width")
            return flat.index_select(0, self.keys.flatten()).unflatten(0, self.keys.shape).transpose(1, 2)

        by_block = "(row block) head (group query) width"
        blocks = pad(query, (0, 0, 0, -length % _QUERIES))
        blocks = rearrange(blocks, f"row (head group) (block query) width -> {by_block}", **sizes)
        attended = scaled_dot_product_attention(
            blocks, gathered(key), gathered(value), attn_mask=self.blocks, **options
        )
        attended = rearrange(attended, f"{by_block} -> row (block query) (head group) width", **sizes)
        return attended[:, :length].transpose(1, 2)
