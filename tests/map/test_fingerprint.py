"""A map's key changes when its results could, and not otherwise."""

import os
from functools import partial

import pytest
from helpers import python
from map_cache_cases import CASES, try_case

import fastimg
from fastimg.map.fingerprint import Fingerprint


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    code = f"""
from huggingface_hub import hf_hub_download
try:
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("google-bert/bert-base-uncased", name, local_dir={str(folder)!r}, token=False)
except Exception as error:
    print(type(error).__name__)
"""
    if failure := python(code, HF_ENDPOINT=os.environ["CALLERS_HF_ENDPOINT"]):
        pytest.skip(f"the tokenizer could not be downloaded: {failure}")
    return str(folder)


@pytest.mark.parametrize("name", CASES)
def test_between_processes(name, tmp_path, request, monkeypatch):
    kind, _, reason = CASES[name]
    if kind == "tokenizer":
        monkeypatch.setenv("TOKENIZER", request.getfixturevalue("bert"))
    ran, log = try_case(name, "fastimg", tmp_path)
    assert ran == bool(reason)
    assert not reason or f"because {reason} changed" in log


def parts(*cells):
    """Of `fn`, after running each cell as a notebook would."""
    namespace, known = {"__name__": "__main__"}, Fingerprint()
    for number, cell in enumerate(cells):
        exec(compile(cell, f"<cell {number} of {len(cells)}>", "exec"), namespace)
    known.add("the function", namespace["fn"])
    return known.parts


def test_cells_comments_and_docstrings_do_not_count():
    body = "\n    try:\n        return np.sum(row, axis=0) if row else None\n    except KeyError:\n        return 1"
    assert parts(f"import numpy as np\ndef fn(row):{body}") == parts(
        "import numpy as np", "x = 1", f'\ndef fn(row):\n    "Why."{body}'
    )


@pytest.mark.parametrize(
    "code",
    [
        "fn = lambda row: f(axis_@=1)",
        "fn = lambda row: [lambda: x + @ for x in row]",
        "fn = lambda row: row in {'a', ('b', @)}",
        "def fn(row, *, k=@): pass",
        "def fn(row): return fn.k\nfn.k = @",
        "import functools\nfn = functools.partial(lambda row, k: k, k=@)",
        "import functools\n@functools.lru_cache\ndef g(): return @\nfn = lambda row: g()",
        "import functools\n@functools.singledispatch\ndef g(x): return @\nfn = lambda row: g(1)",
        "import torch\n@torch.no_grad()\ndef fn(row): return @",
        "import numba\n@numba.njit\ndef g(): return @\nfn = lambda row: g()",
        "import numpy as np\ng = np.vectorize(lambda x: x + @)\nfn = lambda row: g(row)",
        "import numpy as np\nW = np.zeros(10**5); W[777] = @\nfn = lambda row: W",
        "def a(n): return b(n)\ndef b(n): return a(n - @)\nfn = lambda row: a(1)",
        "class A:\n    def g(self): return @\nclass B(A):\n    def __call__(self, row): return super().g()\nfn = B()",
        "class A:\n    @property\n    def k(self): return @\n    def g(self, row): return self.k\nfn = A().g",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass C:\n    k: int\nc = C(@)\nfn = lambda row: c.k",
        "import enum\nclass E(enum.Enum):\n    A = @\nfn = lambda row: E.A.value",
        "import collections\np = collections.namedtuple('P', 'a')(@)\nfn = lambda row: p.a",
        "import re\nr = re.compile('@')\nfn = r.match",
        "T = {'a': 1, 'b': 1}; T = dict(sorted(T.items(), reverse=@ == 2))\nfn = lambda row: list(T)",
        "L = [@]; L.append(L)\nfn = lambda row: L",
        "S = {frozenset({@}), frozenset({7})}\nfn = lambda row: S",
        "import types\nm = types.ModuleType('own'); m.k = @\nfn = lambda row: getattr(m, 'k')",
        "from torchvision import transforms as T\nt = T.Compose([T.Resize(@), T.Lambda(abs)])\nfn = lambda row: t(row)",
        "import torch\nm = torch.nn.Dropout().train(@ == 2)\nfn = lambda row: m(row)",
        "B = b'@'\nfn = lambda row: B",
        "from PIL import Image\nI = Image.new('L', (2, 2), @)\nfn = lambda row: I",
        "from PIL import Image\nI = Image.new('P', (2, 2)); I.putpalette([@, 0, 0])\nfn = lambda row: I",
        "import fastimg\nS = fastimg.load({'n': [@]}, progress=False)\nfn = lambda row: S[0]",
        "import fastimg\nS = fastimg.load({'n': [0, 1, 2]}, progress=False).select([@])\nfn = lambda row: S[0]",
        "import numpy as np\ng = np.sin if @ == 1 else np.cos\nfn = lambda row: g(row)",
        "import functools\nclass A:\n    @functools.cached_property\n    def k(self): return @\nfn = lambda row: A().k",
        "import logging\nlog = logging.getLogger('own')\nfn = lambda row: log.info(@)",
        "from random import random\nrandom()\nfn = lambda row: random() + @",
    ],
)
def test_every_kind_of_change_counts(code):
    def version(number):
        return parts(
            "\n".join(
                line if line.lstrip()[:1] == "@" else line.replace("@", number) for line in code.split("\n")
            )
        )

    assert version("1") == version("1") != version("2")


def test_imports_inside_the_function(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_helpers.py").write_text("K = 1")
    for statement in ("from own_helpers import K", "import own_helpers as h"):
        before = parts(f"def fn(row):\n    import numpy\n    {statement}")
        __import__("own_helpers").K += 1
        assert parts(f"def fn(row):\n    import numpy\n    {statement}") != before
        assert "the version of `numpy`" in before


def test_what_cannot_be_known_is_named_and_needs_a_key():
    store = fastimg.load({"n": [1]})
    numbers = (n for n in range(9))
    with open(os.devnull) as log:
        for name, function in (
            ("numbers", lambda row: {"m": next(numbers)}),
            ("log", lambda row: {"m": log.closed}),
        ):
            with pytest.raises(fastimg.UsageError, match=f"`{name}`.*key="):
                store.map(function)
    results = [store.map(lambda row: {"m": next(numbers)}, key=key)[0]["m"] for key in ("a", "a", "b")]
    assert results == [0, 0, 1]


ENUM = """
class E(enum.Enum):
    def __new__(cls, value, extra):
        member = object.__new__(cls)
        member._value_, member.extra = value, extra
        return member
    ROAD = 7, @
"""


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        (ENUM, "E(7).extra"),
        ("class E(enum.Enum):\n A = 1\n _missing_ = classmethod(lambda cls, value: @)", "E(2)"),
        ("class M(type):\n def size(cls): return @\nclass C(metaclass=M): pass", "C.size()"),
        ("h = numpy.frompyfunc(lambda x: @, 1, 1)", "h(1)"),
        ("h = numpy.vectorize(lambda x: @)", "h(1)"),
        ("A, B = object(), object()\nMODE = (A, B)[@ - 1]", "(MODE is A, MODE is B)"),
        ("sys.argv[1:] = ['@']", "sys.argv[1]"),
        ("sys.argv[1:] = ['@']", "argparse.ArgumentParser().parse_known_args()"),
        ("size = @", "globals()['si' + 'ze']"),
        ("class C:\n def __reduce__(self): return 'c'\nc = C()\nc.size = @", "c.size"),
    ],
)
def test_what_is_reached_indirectly_counts(setup, expression, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script"])

    def with_value(value):
        own = setup.replace("@", value)
        return parts("import argparse, enum, sys, numpy", own, f"def fn(row): return {expression}")

    assert with_value("1") == with_value("1") != with_value("2")


def test_code_that_cannot_be_seen_is_refused():
    with pytest.raises(fastimg.UsageError, match=r"import_module.*key="):
        parts("import importlib\ndef fn(row): return importlib.import_module(row).f()")


def test_one_key_on_two_functions_gives_two_results():
    def adding(number):
        return lambda row: {"y": row["x"] + number}

    def add(number, row):
        return {"y": row["x"] + number}

    functions = [
        lambda row: {"y": 0},
        lambda row: {"y": 1},
        adding(2),
        adding(3),
        partial(add, 4),
        partial(add, 5),
    ]
    store = fastimg.load({"x": [0]})
    assert [store.map(function, key="v1")[0]["y"] for function in functions] == list(range(6))
