"""When a `map` should hit its cache and when it should miss, as scripts that either library can run."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, sys
import prep, somelib
LIBRARY, TEXTS, WORKERS, SIZE = {library!r}, ["a cat", "two dogs"], 1, 3
WORDS = {{"a", "cat", "two", "dogs"}}

def ran():
    open("ran", "w").close()

def make(scale):
    def fn(row, offset=1):
        ran()  # marks the run
        known = sum(word in WORDS and word in {{"a", "two"}} for word in row["text"].split())
        return {{"n": prep.crop(len(row["text"])) * scale + offset + SIZE + known + somelib.one(), "more": more(row)}}
    return fn
{extra}
if __name__ == "__main__":
    if LIBRARY == "fastimg":
        import fastimg
        if not os.path.exists(place := f"data{{len(TEXTS)}}"):
            fastimg.convert({{"text": TEXTS}}, place, progress=False)
        fastimg.open(place).map(make(2), workers=WORKERS)
    else:
        import datasets
        if not os.path.exists(place := f"data{{len(TEXTS)}}"):
            datasets.Dataset.from_dict({{"text": TEXTS}}).save_to_disk(place)
        datasets.load_from_disk(place).map(make(2), num_proc=WORKERS if WORKERS > 1 else None)
"""
EXTRAS = {
    "plain": "def more(row): return 0",
    "model": """
import torch
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
def more(row): return model(torch.ones(1)).item()
""",
    "tokenizer": """
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(os.environ["TOKENIZER"])
def more(row): return tokenizer(row["text"], truncation=True, max_length=3)["input_ids"]
""",
}
FILES = {
    "prep.py": "import deep\ndef crop(n): return deep.inner(n)\ndef unused(): return 1\n",
    "deep.py": "def inner(n): return n + 1\n",
    "site-packages/somelib.py": "def one(): return 1\n",
    "site-packages/somelib-1.0.dist-info/RECORD": "somelib.py,,\n",
}


def edit(name, old, new):
    def apply(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    return apply


def before_more(line):
    return edit("job.py", "def more", f"{line}\ndef more")


def in_memory(folder):
    edit("job.py", "fastimg.open(place)", 'fastimg.load({"text": TEXTS})')(folder)
    edit("job.py", "datasets.load_from_disk(place)", 'datasets.Dataset.from_dict({"text": TEXTS})')(folder)
    run(folder)


def move(folder):
    (folder / "data2").rename(folder / "moved2")
    edit("job.py", 'f"data', 'f"moved')(folder)


def upgrade(folder):
    (folder / "site-packages/somelib-1.0.dist-info").rename(folder / "site-packages/somelib-2.0.dist-info")


# What changes between two runs: the script's kind, the change, and for a miss what fastimg should name.
CASES = {
    "A new process, with another PYTHONHASHSEED": ("plain", lambda _: None, None),
    "The same, on data from a dict": ("plain", in_memory, None),
    "The data is moved": ("plain", move, None),
    "Another number of workers": ("plain", edit("job.py", "], 1, 3", "], 2, 3"), None),
    "Comments are edited, and the function moves": (
        "plain",
        edit("job.py", "# marks the run", "\n\n        # new"),
        None,
    ),
    "An unused function beside a helper changes": ("plain", edit("prep.py", "return 1", "return 22"), None),
    "The tokenizer has been called before": (
        "tokenizer",
        before_more("tokenizer(['x'], padding=True, truncation=True)"),
        None,
    ),
    "The data changes": ("plain", edit("job.py", '"two dogs"]', '"two dogs", "x"]'), "the data"),
    "The function's code changes": ("plain", edit("job.py", "+ offset", "- offset"), "the function"),
    "A default changes": ("plain", edit("job.py", "offset=1", "offset=2"), "a default argument"),
    "A closure variable changes": ("plain", edit("job.py", "make(2)", "make(3)"), "closure variable `scale`"),
    "A global changes": ("plain", edit("job.py", "], 1, 3", "], 1, 4"), "global `SIZE`"),
    "An imported helper changes": (
        "plain",
        edit("prep.py", "inner(n)", "inner(n) * 2"),
        "helper `prep.crop`",
    ),
    "That helper's helper changes": ("plain", edit("deep.py", "n + 1", "n + 22"), "helper `deep.inner`"),
    "A library's version changes": ("plain", upgrade, "the version of `somelib`"),
    "A model's weights change": (
        "model",
        edit("job.py", "manual_seed(0)", "manual_seed(1)"),
        "global `model` of `more`",
    ),
    "The tokenizer's vocabulary changes": (
        "tokenizer",
        before_more("tokenizer.add_tokens(['a cat'])"),
        "global `tokenizer` of `more`",
    ),
    "A tokenizer setting changes": (
        "tokenizer",
        before_more("tokenizer.truncation_side = 'left'"),
        "global `tokenizer` of `more`",
    ),
}


def run(folder, hash_seed="1"):
    """Whether the function ran, and what was logged."""
    (folder / "ran").unlink(missing_ok=True)
    places = {"PYTHONPATH": str(folder / "site-packages"), "FASTIMG_CACHE": str(folder / "cache")}
    environment = {**os.environ, **places, "PYTHONHASHSEED": hash_seed, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, "job.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return (folder / "ran").exists(), done.stderr


def try_case(name, library, folder: Path):
    kind, change, _ = CASES[name]
    for path, text in {**FILES, "job.py": SCRIPT.format(library=library, extra=EXTRAS[kind])}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    assert run(folder)[0]
    change(folder)
    return run(folder, hash_seed="2")
