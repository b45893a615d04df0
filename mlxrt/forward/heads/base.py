"""What a head offers, and what it borrows from the model that it drafts for, its target."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten

from mlxrt.forward.structure import ModelStructure

Tensors = dict[str, mx.array]

# The logit of a token that a head cannot name. It is finite, so that a grammar can still force it.
UNLIKELY = -1e4


class Mismatch(Exception):
    """Why a head cannot draft for this target."""


class Attention(NamedTuple):
    """The keys and values of one of a head's layers."""

    heads: int
    width: int
    window: int | None = None


class Target:
    """Not a module, so that a head which holds it does not count its weights."""

    def __init__(self, structure: ModelStructure, architecture: str) -> None:
        if structure.embedding is None or structure.trunk is None:
            raise Mismatch("the model has no embedding or layers that a head could use")
        modules = {id(module): module for module in structure.module.modules()}
        self.architecture = architecture
        self.hidden_size: int = structure.hidden_size
        self.vocab_size: int = structure.vocab_size
        self.layer_count = len(structure.layers)
        self.layers = structure.layout(True, None).layers
        self.language = getattr(structure.module, "language_model", structure.module)
        self.trunk = modules[structure.trunk]
        self.embedding = modules[structure.embedding]
        self._output = None if structure.head is None else modules[structure.head]

    def embed(self, tokens: mx.array) -> Any:
        scale = getattr(self.trunk, "embed_scale", None)
        return self.embedding(tokens) if scale is None else self.embedding(tokens) * scale

    def joined(self, tapped: Sequence[mx.array]) -> mx.array:
        """Layers' outputs, side by side. Qwen4's residual streams are mixed into one first."""
        mixer = self.trunk.get("hyper_connection_mixer")
        return mx.concatenate([mixer(each) if mixer else each for each in tapped], axis=-1)

    def logits(self, hidden: mx.array) -> Any:
        return (self._output or self.embedding.as_linear)(hidden)

    def expect(self, **stated: int | None) -> None:
        """Refuse a head whose config gives other sizes for its target."""
        for name, size in stated.items():
            actual = getattr(self, name)
            if size not in (None, actual):
                raise Mismatch(f"its target's {name} is {size}, and this model's is {actual}")

    def checked_taps(self, layers: Sequence[int]) -> tuple[int, ...]:
        if not layers or not all(0 <= layer < self.layer_count for layer in layers):
            last = self.layer_count - 1
            raise Mismatch(f"it reads layers {list(layers)}, and this model has 0 to {last}")
        return tuple(layers)


class Head(Module):
    """Arrays are packed as the target's are, [T, 1, width].

    A head's *features* at a position are what it makes of the target's hidden states there. Most
    heads draft a token at a time, each from the token before and the features before that, and
    then go on from their own output. One with a `block_size` drafts all its tokens in one call,
    and is given each row's place in its block in place of features.
    """

    name: str
    taps: Sequence[int]  # the target's layers whose output it reads

    def __init__(self, target: Target) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target = target
        self.attention: Sequence[Attention] = ()
        self.borrowed: Sequence[int] = ()  # the target's leaves that it reads, if it has no keys
        self.feature_size = 0  # if it drafts a token at a time
        self.block_size: int | None = None
        self.drafts_from_root = False  # a block's first row already gives a token
        self.follows_previous = False  # it has a `logits_after` of its own

    @property
    def tensors(self) -> Tensors:
        return dict(cast(Any, tree_flatten(self.parameters())))  # type: ignore[no-untyped-call]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.tensors.values())

    @property
    def dtype(self) -> mx.Dtype:
        return next(x.dtype for name, x in self.tensors.items() if "norm" in name)

    def features(self, hidden: Sequence[mx.array]) -> Any:
        raise NotImplementedError

    def write(self, tokens: mx.array, features: mx.array, caches: Sequence[Any]) -> None:
        """Give `caches` the keys and values of known tokens."""
        raise NotImplementedError

    def __call__(self, tokens: mx.array, features: Any, caches: Sequence[Any]) -> tuple[Any, Any]:
        """The input of `logits`, and the features to go on from."""
        raise NotImplementedError

    def logits(self, hidden: mx.array) -> Any:
        """Over the target's vocabulary."""
        raise NotImplementedError

    def logits_after(self, previous: mx.array, hidden: mx.array, logits: mx.array) -> mx.array:
        """For a block: rows of `logits`, once the tokens before them have been drawn."""
        return logits

    def sanitize(self, tensors: Tensors) -> Tensors:
        """A checkpoint's tensors, under the names of the parameters."""
        return tensors
