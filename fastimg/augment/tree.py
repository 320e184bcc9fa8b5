"""A pipeline as a tree: ops at the leaves, and above them nodes that choose which ones run on an image."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from enum import IntEnum

import numpy as np

from fastimg.augment.formats import ITEM_SIZES, ImageFormat
from fastimg.augment.op import Constants, Op, Parameters, Reads, Window, Writes, record_dtype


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


# ---- The tree as a flat table, which the planner and the executor read ----


Compile = Callable[[type[Op], str], int]
"""Gives the address of an op's compiled method, or 0 if it has none of that name."""


class Kind(IntEnum):
    LEAF = 0
    CHAIN = 1
    MAYBE = 2
    SOME_OF = 3
    SHUFFLED = 4


@dataclass
class Row:
    """One node, as compiled code reads it."""

    kind: int
    first_child: int = 0
    children: int = 0
    source: int = 0
    chance: float = 0
    pick: int = 0
    picks: int = 0
    share: float = 0
    """Under a `SomeOf`, the child's chance to be drawn first."""
    # The rest is for leaves. The first four are addresses.
    arguments: int = 0
    plan: int = 0
    run: int = 0
    move_boxes: int = 0
    reads: int = 0
    writes: int = 0
    item_size: int = 0
    channels: int = 0


ROW_BYTES = record_dtype(Row).itemsize


class NodeTable:
    """A `Row` for each node. It holds addresses, and so is valid only in this process and its forks."""

    def __init__(self, root: Node, compile_op: Compile, masks: ImageFormat | None = None) -> None:
        """With `masks`, the table that runs the same plans on masks of that format."""
        self.nodes = [root]
        self._buffers: list[np.ndarray] = []
        rows: list[tuple[float, ...]] = []
        shares: dict[int, float] = {}
        for number, node in enumerate(self.nodes):  # breadth first, which puts siblings side by side
            row = Row(_KINDS[type(node)], share=shares.get(number, 0))
            if not isinstance(node, Leaf):
                row.first_child, row.children = len(self.nodes), len(node.children)
                for name in ("source", "chance", "pick", "picks"):
                    setattr(row, name, getattr(node, name, 0))
                self.nodes += node.children
                if isinstance(node, SomeOf):
                    shares.update(enumerate(np.divide(node.weights, sum(node.weights)), row.first_child))
            elif (op := node.op if masks is None else node.mask_op) is None:
                row.writes = Writes.NOTHING
            else:
                row.arguments, row.run = self._store_arguments(op), compile_op(type(op), "run")
                if masks is None:  # their plans are the images'
                    row.plan = compile_op(type(op), "plan")
                    row.move_boxes = compile_op(type(op), "move_boxes") if node.has_boxes else 0
                row.reads, row.writes = op.access()
                row.item_size, row.channels = ITEM_SIZES[(masks or node).dtype], (masks or node).channels
            rows.append(astuple(row))
        self.address = self._store(np.array(rows, record_dtype(Row)).tobytes())
        self.leaves = {
            self.address + number * ROW_BYTES: node
            for number, node in enumerate(self.nodes)
            if isinstance(node, Leaf)
        }
        """By the address of their row, which is what a plan's entries hold."""
        self.has_boxes = any(leaf.has_boxes for leaf in self.leaves.values())
        kinds: list[type[Parameters]] = [leaf.op.parameters for leaf in self.leaves.values()]
        self.plan_shape = max_ops(root), max([len(fields(Window)), *(len(fields(kind)) for kind in kinds)])
        """The most entries in one image's plan, and the numbers in an entry."""

    def leaves_of(self, rows: Iterable[int]) -> list[Leaf]:
        return [self.leaves[row] for row in rows if row in self.leaves]

    def _store_arguments(self, op: Op) -> int:
        values = tuple(self._store(value) if isinstance(value, Constants) else value for value in astuple(op))
        return self._store(np.array(values, record_dtype(type(op))).tobytes())

    def _store(self, content: bytes) -> int:
        self._buffers.append(np.frombuffer(content, np.uint8).copy())
        return self._buffers[-1].ctypes.data


_KINDS = {
    Leaf: Kind.LEAF,
    Chain: Kind.CHAIN,
    Maybe: Kind.MAYBE,
    SomeOf: Kind.SOME_OF,
    Shuffled: Kind.SHUFFLED,
}
