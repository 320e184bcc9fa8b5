"""What it takes to add an op: its own file and one translation."""

import re

import pytest
from helpers import REPO, python

from fastimg.augment.op import MaskRules, Op, Reads, Writes


def test_the_op_in_the_docs_works(tmp_path):
    op, translation, _ = re.findall(
        r"```py\n(.*?)```", (REPO / "docs" / "architecture.md").read_text(), re.DOTALL
    )
    (tmp_path / "adding.py").write_text(f"""{op}
import fastimg, numpy as np, torch
from fastimg import augment
from fastimg.torch.fusion.translator import Translator, translates
import fastimg.torch.fusion.pipeline  # first, so that this translation takes the place of its own
from torchvision.transforms import v2
augment.RandomNegative = RandomNegative
{translation}
images = np.random.default_rng(0).integers(0, 256, (200, 9, 9), np.uint8)
steps = v2.Compose([v2.CenterCrop(7), v2.RandomInvert(0.3), v2.ToImage()])
dataset = fastimg.FastImageDataset({{"image": images, "mask": images}}, transforms=steps)
assert "per sample" not in dataset.explain()
torch.manual_seed(0)
images, masks = next(iter(fastimg.Loader(dataset, 200)))
inverted = (images == 255 - masks).flatten(1).all(1)
assert torch.equal(images[~inverted], masks[~inverted]) and 40 < inverted.sum() < 80
""")
    python(f"sys.path.append({str(tmp_path)!r}); import adding")


def test_an_op_has_no_default_for_what_could_go_wrong_in_silence():
    with pytest.raises(TypeError, match="moves_pixels and access"):
        type("Vague", (Op,), {})
    declared = {"moves_pixels": True, "access": lambda _: (Reads.ANY, Writes.IMAGE)}
    with pytest.raises(TypeError, match="for_masks"):
        type("Warp", (Op,), declared)().for_masks(MaskRules(0))


def test_a_pipeline_loads_only_the_ops_that_it_uses():
    python("""
import numpy as np, fastimg
from fastimg import augment
assert "numba" not in sys.modules
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat
from fastimg.augment.kernels import jit
program = compile_steps([augment.RandomHorizontalFlip()], ImageFormat("uint8", 1, False), planar=False)
program.apply(np.eye(3, dtype="u1"))
assert [one.__qualname__ for one in jit._callbacks] == ["Flip.plan"]
""")
