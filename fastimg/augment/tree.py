"""A pipeline as a tree: ops at the leaves, and above them nodes that choose which ones an image meets."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastimg.augment.op import Op

Place = tuple[int, ...]
"""A step's position in its pipeline, then in each step that encloses others. It names its random stream."""


@dataclass(frozen=True)
class Leaf:
    op: Op
    mask_op: Op | None
    dtype: str
    """With `channels`, what the op makes."""
    channels: int
    place: Place
    label: str
    """The step that it belongs to, for messages."""


@dataclass(frozen=True)
class Chain:
    """Its children, one after the other."""

    children: tuple["Node", ...]
    place: Place = ()


@dataclass(frozen=True)
class Maybe:
    """All its children, or none."""

    children: tuple["Node", ...]
    place: Place
    chance: float


@dataclass(frozen=True)
class OneOf:
    children: tuple["Node", ...]
    place: Place
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Shuffled:
    """All its children, in a random order."""

    children: tuple["Node", ...]
    place: Place


Node = Leaf | Chain | Maybe | OneOf | Shuffled


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in () if isinstance(node, Leaf) else node.children:
        yield from walk(child)


def leaves(node: Node) -> list[Leaf]:
    return [one for one in walk(node) if isinstance(one, Leaf)]


def most_ops(node: Node) -> int:
    """That one image can meet."""
    if isinstance(node, Leaf):
        return 1
    counts = map(most_ops, node.children)
    return max(counts) if isinstance(node, OneOf) else sum(counts)


def is_random(node: Node) -> bool:
    return any(
        one.op.is_random and not one.op.is_given_its_amount()
        if isinstance(one, Leaf)
        else not isinstance(one, Chain)
        for one in walk(node)
    )
