"""Watch what each weight of an architecture does, in one pass of a twin that has no weights.

The twin is built from the config, so no hook, wrapper or device of the real model is involved. Its activations are
real, and all 0. Its weights take no memory, and no product with a matrix is worked out.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Cache

Makers = frozenset[str]  # the last weights on each path that leads to a tensor
STREAM = "the block's input"  # the maker on a path that has met no weight since
TOKENS = 3
HEAD_OUTPUTS = (2.0**-10, 2.0**20)

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_BLANKS = (_aten.zeros_like, _aten.empty_like, _aten.new_zeros, _aten.new_empty)  # these take only a shape
_CHOICES = (_aten.topk, _aten.sort, _aten.argmax, _aten.max)
_CHUNK_SIZES = {"chunk_size", "mamba_chunk_size"}  # a state-space layer pads its tokens to this, at great cost
_NONE: Makers = frozenset()


@dataclass
class Dataflow:
    """Weights and modules go by their names in the twin."""

    twin: Any
    reads: dict[str, Makers] = field(default_factory=dict)  # what each weight is first applied to, in that order
    inputs_first: dict[str, bool] = field(default_factory=dict)  # for each matrix: is it stored as (input, output)?
    choosers: set[str] = field(default_factory=set)  # what they make is ranked, as a router's scores are
    outputs: list[tuple[str, Makers]] = field(default_factory=list)  # of each module that ran, as it ended
    given_the_cache: set[str] = field(default_factory=set)  # modules
    took_a_softmax: set[str] = field(default_factory=set)  # modules
    state_shape: Sequence[int] = ()  # of a block's output, for one row
    cached_numbers: int = 0  # of one token's keys and values, in all layers
    logits: Sequence[float] = ()  # what the model makes of each of the `HEAD_OUTPUTS`


def dataflow(kind: Any, config: Any) -> Dataflow:
    """`kind` is the model's class."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        flow = Dataflow(_weightless(kind, config))
        flow.twin.get_output_embeddings().register_forward_hook(_write_head_outputs)
        ids = torch.ones(1, TOKENS, dtype=torch.long)
        with _Watcher(flow, ids).watching(flow.twin.get_submodule(blocks_name(flow.twin))):
            result = flow.twin(input_ids=ids, use_cache=True)
    flow.logits = result.logits[0, 0, : len(HEAD_OUTPUTS)].tolist()
    cache = next((value for value in result.values() if isinstance(value, Cache)), None)  # its name differs by release
    arrays = [getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values")]
    flow.cached_numbers = sum(array.numel() for array in arrays if array is not None) // TOKENS
    return flow


def blocks_name(module: Any) -> str:
    """The name of the list of a model's text blocks, or "" if it has none."""
    depth = getattr(module.config.get_text_config(), "num_hidden_layers", None)
    lists = [name for name, part in module.named_modules() if isinstance(part, nn.ModuleList) and len(part) == depth]
    return next((name for name in lists if not re.search("vision|visual|audio", name)), "")


def _write_head_outputs(_: nn.Module, __: Any, output: Tensor) -> None:
    output[..., : len(HEAD_OUTPUTS)] = torch.tensor(HEAD_OUTPUTS)


def _weightless(kind: Any, config: Any) -> nn.Module:
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    config = copy.deepcopy(config)
    for name in vars(config.get_text_config()).keys() & _CHUNK_SIZES:
        setattr(config.get_text_config(), name, TOKENS)
    with torch.device("meta"):
        twin = kind._from_config(config, **options)
    for part in twin.modules():
        for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(part, name, nn.Parameter(_one_row(weight), requires_grad=False))
        for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(part, name, _one_row(buffer))
    return twin.eval()


def _one_row(like: Tensor) -> Tensor:
    """Zeros of that shape, in the memory of one row. So the last axis is the one whose stride is not 0."""
    return torch.zeros(like.shape[-1:], dtype=like.dtype).expand(like.shape)


class _Watcher(TorchDispatchMode):
    """A tensor is known by its storage, so that its views, and whatever is written into it, count as it does."""

    def __init__(self, flow: Dataflow, ids: Tensor) -> None:
        super().__init__()
        self._flow = flow
        named = flow.twin.named_parameters()
        self._weights = WeakKeyDictionary({weight.untyped_storage(): frozenset([name]) for name, weight in named})
        self._makers = WeakKeyDictionary({ids.untyped_storage(): frozenset([STREAM])})
        self._running: list[str] = []

    @contextmanager
    def watching(self, blocks: Any) -> Iterator[None]:
        for name, part in self._flow.twin.named_modules():
            part.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            part.register_forward_hook(partial(self._leave, name))
        for block in blocks:
            block.register_forward_pre_hook(self._enter_block, with_kwargs=True)
        with self:
            yield

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(name)
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            self._flow.given_the_cache.add(name)

    def _leave(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        self._running.pop()
        self._flow.outputs.append((name, self._joined(self._makers, _tensors(output)[:1])))

    def _enter_block(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        state = args[0] if args else kwargs["hidden_states"]
        self._makers[state.untyped_storage()] = frozenset([STREAM])
        self._flow.state_shape = state.shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket
        operands = [] if operation in _BLANKS else _tensors((args, kwargs))
        weights = self._joined(self._weights, operands)
        makers = self._joined(self._makers, operands)
        is_product = bool(weights) and operation in _PRODUCTS
        result = self._product(*args[-2:]) if is_product else func(*args, **(kwargs or {}))
        if operation in _CHOICES:
            self._flow.choosers |= makers
        if operation is _aten._softmax:
            self._flow.took_a_softmax.update(self._running)
        if makers:
            for name in weights:
                self._flow.reads.setdefault(name, makers)
        for tensor in _tensors(result):
            if makers:
                self._makers[tensor.untyped_storage()] = weights or makers
                self._weights.pop(tensor.untyped_storage(), None)
            elif weights:  # as in `1 + weight`, which is yet to be applied
                self._weights[tensor.untyped_storage()] = weights
        return result

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        for operand, summed in ((left, -1), (right, -2)):
            for name in self._joined(self._weights, [operand]):
                self._flow.inputs_first[name] = operand.stride(summed) == 0
        return torch.zeros(*left.shape[:-1], right.shape[-1], dtype=left.dtype)

    @staticmethod
    def _joined(by_storage: Mapping[Any, Makers], tensors: Sequence[Tensor]) -> Makers:
        return _NONE.union(*(by_storage.get(tensor.untyped_storage(), _NONE) for tensor in tensors))


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.numel()]
