"""Know each part of an architecture by what it does. Names differ between architectures, and often mislead.

When an architecture is first loaded, a twin with no weights is built from its config and run on three tokens.

- attention: It is handed the cache. Its norms are those that feed it, or that act on its output alone.
- the MLP: It is the largest other branch off the residual stream.
- a matrix: It enters a matrix product. Each expert's is quantised, adapted and decomposed as one of its own.
- a router: Its output is ranked. Quantisation, LoRA and RepSelect leave it alone.
- the head's scale and cap: They are read off the logits.

If the twin cannot be run, the blocks' outputs and the replies still work, and whatever needs a part is refused by name.
So is a site that a block lacks.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import transformers
from scipy.cluster.hierarchy import DisjointSet
from torch import nn
from transformers.pytorch_utils import Conv1D

from vestige.activations.loading.dataflow import HEAD_OUTPUTS, STREAM, Dataflow, blocks_name, dataflow

LINEAR = (nn.Linear, Conv1D)


@dataclass(frozen=True)
class Block:
    """Modules and weights go by their names within the block. A module is None where the block has no such thing."""

    attention_out: str | None = None  # the module whose output joins the residual stream
    mlp_out: str | None = None
    heads: str | None = None  # the projection whose input is the heads' outputs, side by side
    neurons: str | None = None
    dense_mlp: str | None = None  # the MLP, where that is one module and has no experts
    of_attention: frozenset[str] = frozenset()  # the children that serve attention, such as its norm
    of_mlp: frozenset[str] = frozenset()  # the children that hold the MLP's matrices
    mlp_ends: frozenset[str] = frozenset()  # the matrices that make the MLP's output, with their biases
    routers: frozenset[str] = frozenset()  # the matrices that choose among experts
    # The matrices that are no linear layer's, such as the experts' stacks. Each is true if stored as (input, output).
    bare_matrices: Mapping[str, bool] = field(default_factory=dict)
    parallel: bool = False  # attention and MLP read the same input, so no state lies between them


@dataclass(frozen=True)
class Anatomy:
    """With a `fault`, the twin could not be run, and only the blocks' outputs can be read."""

    blocks: tuple[Block, ...]
    embedding: frozenset[str] = frozenset()  # the weights that act before the blocks
    streams: int = 1
    streams_first: bool = False  # a state is (stream, row, token, width), and not (row, token, stream, width)
    blocks_share_states: bool = True  # a block reads more of an earlier one than its output
    cached_numbers: int = 0  # of one token's keys and values, in all layers
    logit_scale: float = 1.0  # the logits are `cap * tanh(scale * x / cap)` of the head's output
    logit_cap: float | None = None
    fault: str = ""


_KNOWN: dict[tuple[type, str], Anatomy] = {}
_OF_THE_CHECKPOINT = ("_name_or_path", "dtype", "transformers_version", "architectures")


def anatomy_of(kind: type, config: Any) -> Anatomy:
    """It is found once for each class and config."""
    key = (kind, repr(sorted(entry for entry in config.to_dict().items() if entry[0] not in _OF_THE_CHECKPOINT)))
    if key not in _KNOWN:
        _KNOWN[key] = _found(kind, config)
    return _KNOWN[key]


def state_width(config: Any) -> int:
    """`Model.width`, for a text config."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return int(config.hidden_size * (anatomy_of(kind, config).streams if kind else 1))


def _found(kind: type, config: Any) -> Anatomy:
    depth = config.get_text_config().num_hidden_layers
    try:
        flow = dataflow(kind, config)
    except Exception as error:  # an architecture's own code may raise anything
        cause = f"{error!r:.200}"
    else:
        blocks = blocks_name(flow.twin)
        if any(name.startswith(f"{blocks}.") for name in flow.given_the_cache):
            return _read(flow, blocks, depth)
        cause = "none of them takes a cache"
    return Anatomy((Block(),) * depth, fault=f"the parts of a {config.model_type} block cannot be told apart ({cause})")


def _read(flow: Dataflow, stack: str, depth: int) -> Anatomy:
    readers = [_Reader(flow, f"{stack}.{layer}.") for layer in range(depth)]
    used = list(flow.reads)
    inside = {name for name in used if name.startswith(f"{stack}.")}
    first = min(map(used.index, inside))
    _, *middle, _ = flow.state_shape
    streams_first = len(middle) == 2 and flow.state_shape[0] > 1
    streams = flow.state_shape[0 if streams_first else 2] if len(middle) == 2 else 1
    read_elsewhere = (reader.made_from(reader.weights) - reader.weights for reader in readers)
    small, large = flow.logits
    scale = small / HEAD_OUTPUTS[0]
    return Anatomy(
        blocks=tuple(reader.block() for reader in readers),
        embedding=frozenset(used[:first]),
        streams=streams,
        streams_first=streams_first,
        blocks_share_states=any(makers & inside for makers in read_elsewhere),
        cached_numbers=flow.cached_numbers,
        logit_scale=scale,
        logit_cap=large if large < scale * HEAD_OUTPUTS[1] / 2 else None,
    )


@dataclass(frozen=True)
class _Reader:
    """Reads the dataflow of the block whose names begin with the `prefix`. Every set is of weights' names."""

    flow: Dataflow
    prefix: str

    def block(self) -> Block:
        attention_out = self._last_module(self._attention)
        matrices = self._matrices
        in_mlp = self._mlp & matrices.keys()
        ends = self._ends(in_mlp)
        of_mlp = self._children(in_mlp)
        ranked = self.flow.choosers & self._mlp
        routers = ranked | self.made_from(ranked - in_mlp)  # a bias may lie between
        biases = [re.sub(r"\.weight$", ".bias", name) for name in ends] + [f"{name}_bias" for name in ends]
        bare = matrices.keys() - self._layers.keys()
        attending = {name for name in self._mixing if self._child(name) in self._softmaxed}
        is_dense = all(len(self._shape(name)) == 2 for name in in_mlp) and len(ends) == 1
        return Block(
            attention_out=attention_out,
            mlp_out=self._last_module(self._mlp),
            heads=self._projection(self._ends(attending & matrices.keys())),
            neurons=self._projection(ends),
            dense_mlp=min(of_mlp) if is_dense and len(of_mlp) == 1 else None,
            of_attention=self._children(self._serving_attention),
            of_mlp=of_mlp,
            mlp_ends=self._within({*ends, *biases} & self.weights),
            routers=self._within(routers & in_mlp),
            bare_matrices={name.removeprefix(self.prefix): matrices[name] for name in sorted(bare)},
            parallel=bool(attention_out and self._mlp) and not self._ancestors(self._mlp) & self._attention,
        )

    @cached_property
    def _module(self) -> nn.Module:
        return self.flow.twin.get_submodule(self.prefix[:-1])

    @cached_property
    def weights(self) -> set[str]:
        return {self.prefix + name for name, _ in self._module.named_parameters()}

    def _shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.flow.twin.get_parameter(name).shape)

    def _child(self, name: str) -> str:
        return name.removeprefix(self.prefix).partition(".")[0]

    def _children(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(map(self._child, names))

    def _within(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(name.removeprefix(self.prefix) for name in names)

    def made_from(self, names: Iterable[str]) -> set[str]:
        return {maker for name in names for maker in self.flow.reads.get(name, ())}

    def _ancestors(self, names: Iterable[str]) -> set[str]:
        found: set[str] = set()
        new = self.made_from(names) & self.weights
        while new:
            found |= new
            new = (self.made_from(new) & self.weights) - found
        return found

    @cached_property
    def _softmaxed(self) -> frozenset[str]:
        return self._children(name for name in self.flow.took_a_softmax if name.startswith(self.prefix))

    @cached_property
    def _mixing(self) -> set[str]:
        mixers = self._children(name for name in self.flow.given_the_cache if name.startswith(self.prefix))
        return {name for name in self.weights if self._child(name) in mixers & self._children(self._matrices)}

    @cached_property
    def _attention(self) -> set[str]:
        """The mixer's weights, and those that act on its output before that joins the stream."""
        found = set(self._mixing)
        for name in filter(self.weights.__contains__, self.flow.reads):
            if self.flow.reads[name] <= found and self._child(name) not in self._children(self._matrices):
                found.add(name)
        return found

    @cached_property
    def _serving_attention(self) -> set[str]:
        return self._attention | self._ancestors(self._attention)

    @cached_property
    def _mlp(self) -> set[str]:
        """A branch is what is joined by a child, or by anything but the stream."""
        others = sorted(self.weights - self._serving_attention)
        branches = DisjointSet([*others, *self._children(others)])
        for name in others:
            branches.merge(name, self._child(name))
            makers = self.made_from([name])
            if STREAM not in makers:
                for maker in makers.intersection(others):
                    branches.merge(name, maker)
        with_matrices = [branch & self.weights for branch in branches.subsets() if branch & self._matrices.keys()]
        sizes = {name: self.flow.twin.get_parameter(name).numel() for name in others}
        return max(with_matrices, key=lambda branch: sum(map(sizes.__getitem__, branch)), default=set())

    @cached_property
    def _layers(self) -> dict[str, bool]:
        """The linear layers' matrices. An expert that is a module of its own may not have run."""
        parts = self._module.named_modules(prefix=self.prefix[:-1])
        return {f"{name}.weight": isinstance(part, Conv1D) for name, part in parts if isinstance(part, LINEAR)}

    @cached_property
    def _matrices(self) -> dict[str, bool]:
        """Whether each is stored as (input, output)."""
        return {name: first for name, first in self.flow.inputs_first.items() if name in self.weights} | self._layers

    def _ends(self, matrices: Collection[str]) -> set[str]:
        """Those that are as wide as the stream, and that none of the others reads."""
        read = self._ancestors(matrices)
        widths = {name: self._shape(name)[-1 if self._matrices[name] else -2] for name in matrices}
        return {name for name in matrices if name not in read and widths[name] == self.flow.state_shape[-1]}

    def _projection(self, matrices: Collection[str]) -> str | None:
        """The layer that has the matrix, if there is just one and it is a layer's."""
        owners = [name.removesuffix(".weight") for name in matrices]
        ran = {name for name, _ in self.flow.outputs}
        return owners[0].removeprefix(self.prefix) if len(owners) == 1 and owners[0] in ran else None

    def _last_module(self, branch: set[str]) -> str | None:
        """The last whose output is all that leaves the branch. There is none where the stream itself is normed."""
        of_the_block = dict(self.flow.outputs).get(self.prefix[:-1], frozenset())
        if STREAM not in of_the_block:
            return None
        leaving = (of_the_block | self.made_from(self.weights - branch)) & branch
        for name, makers in reversed(self.flow.outputs):
            if makers == leaving and any(weight.startswith(f"{name}.") for weight in leaving):
                return name.removeprefix(self.prefix)
        return None
