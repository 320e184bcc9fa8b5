"""A pipeline as a tree: ops at the leaves, and above them nodes that choose which ones run on an image."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from fastimg.augment.op import Op, Reads


@dataclass(frozen=True)
class Leaf:
    op: Op
    mask_op: Op | None
    dtype: str
    """With `channels`, what the op makes."""
    channels: int
    label: str
    """The step that it belongs to, for messages."""
    has_boxes: bool = False


@dataclass(frozen=True)
class Chain:
    """Its children, one after the other."""

    children: tuple["Node", ...]


@dataclass(frozen=True)
class Maybe:
    """All its children if the source's number is below `chance`, and else none."""

    children: tuple["Node", ...]
    source: int
    chance: float


class Pick(IntEnum):
    """How children are drawn."""

    INDEX = 0
    """One, by a random whole number."""
    WEIGHTED = 1
    """As `random.choices` draws one, and `np.random.choice` several without replacement."""
    RACE = 2
    """One, as `torch.multinomial` does: each weight is divided by an exponential draw, and the largest wins."""


@dataclass(frozen=True)
class SomeOf:
    """`picks` of its children, drawn without replacement."""

    children: tuple["Node", ...]
    source: int
    pick: Pick
    weights: tuple[float, ...]
    picks: int


@dataclass(frozen=True)
class Shuffled:
    """All its children, the last `picks` of them in a random order. That order is drawn before any child draws."""

    children: tuple["Node", ...]
    source: int
    picks: int


Node = Leaf | Chain | Maybe | SomeOf | Shuffled


def walk(node: Node) -> Iterator[Node]:
    yield node
    for child in () if isinstance(node, Leaf) else node.children:
        yield from walk(child)


def leaves(node: Node) -> list[Leaf]:
    return [member for member in walk(node) if isinstance(member, Leaf)]


def needs_planes(node: Node) -> bool:
    return any(leaf.op.access()[0] is Reads.PLANES for leaf in leaves(node))


def max_ops(node: Node) -> int:
    """The most ops that can run on one image."""
    if isinstance(node, Leaf):
        return 1
    counts = map(max_ops, node.children)
    return sum(sorted(counts)[-node.picks :] if isinstance(node, SomeOf) else counts)
