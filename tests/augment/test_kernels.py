"""The kernels stay inside their images, are vectorised, and are compiled once."""

import os
import platform
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, numbered_parquet, python, varied
from parity import fetched

import fastimg
from fastimg import augment
from fastimg.augment.builder import compile_steps
from fastimg.augment.formats import ImageFormat, Images
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources, kernels


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_no_kernel_touches_a_byte_outside_its_image():
    # Both ways of writing a result agree too. Sources and results each touch a forbidden page, at one end or the other,
    # so a stray access kills the process.
    python("""
import ctypes, mmap, random
import numpy as np
from fastimg import Error, augment as a
from fastimg.augment import program as module
from fastimg.augment.builder import Builder, Configured
from fastimg.augment.formats import Backend, ImageFormat, Library
from fastimg.augment.distribution import Distribution
from fastimg.augment.op import MaskRules
from fastimg.augment.ops.adjustment import Adjust
from fastimg.augment.ops.blur import BoxBlurs
from fastimg.augment.formats import Images
from fastimg.augment.plan import Request
from fastimg.augment.program import Resources

PAGE, ROOM = mmap.PAGESIZE, 1 << 24
def fenced():
    whole = np.frombuffer(mmap.mmap(-1, ROOM + 2 * PAGE), np.uint8)
    for at in (0, ROOM + PAGE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + at), PAGE, 0) == 0
    return lambda size: whole[PAGE:][:size] if rng.random() < 0.5 else whole[:-PAGE][-size:]

rng, source, result, work, ran = random.Random(0), fenced(), fenced(), fenced(), 0
side = lambda: rng.choice([1, 2, 3, 15, 16, 17, 31, 32, 33, rng.randint(1, 90)])
wild = lambda: rng.choice([1e-8, 0.01, 0.5, 1, 2, 90, 1e4, 1e7])
for seed in range(12000):
    warp = rng.choice(["nearest", "bilinear", "bicubic"])
    form = ImageFormat("uint8", rng.randint(1, 4), rng.random() < 0.3)
    builder, mode = Builder(form), rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    steps = [
        a.Resize((side(), side()), mode, antialias=rng.random() < 0.5),
        a.RandomResizedCrop((side(), side()), interpolation=mode),
        a.Pad(side(), 1, rng.choice(["constant", "edge", "reflect", "symmetric"])), a.RandomCrop((side(), side())),
        a.CenterCrop((side(), side())), a.RandomHorizontalFlip(), a.RandomVerticalFlip(),
        a.Grayscale(rng.choice([1, 3])),
        a.RandomErasing(1, (0, 1), (0.01, 100)), a.ToDtype("float32", True), a.ToDtype("float16"), a.Normalize(1, 2),
        a.Resize((side(), side()), rng.choice(["lanczos", "box"])), a.ColorJitter(wild(), wild(), wild(), 0.5),
        a.RandomAdjustSharpness(wild(), 1), a.GaussianBlur(2 * side() - 1, (1e-9, wild())),
        a.RandomOrder([a.RandomEqualize(), a.RandomAutocontrast(), a.RandomSolarize(wild()), a.RandomPosterize(3)]),
        Adjust(BoxBlurs, Distribution.uniform(0, wild())),
        a.RandomRotation(wild(), warp, rng.random() < 0.5, rng.choice([None, (wild(), -wild())])),
        a.RandomAffine(wild(), (wild(), 1), (1e-9, wild()), rng.choice([wild(), (90, 90)]), warp),
        a.RandomAffine(0, None, None, rng.choice([wild(), (0, 0, -wild(), wild())]), warp), a.RandomSolarize(0.5, 1),
        a.RandomZoomOut(7, (1, 3), 1), a.RandomResize(1, 200, mode), a.ScaleJitter((side(), side()), (0.1, 3), mode),
        a.RandomShortestSize([side(), side()], 99, mode), a.RandomPhotometricDistort(), a.RandomChannelPermutation(),
        a.Compose([a.ToDtype("float32"), a.RandomErasing(1, (0, 1), value=rng.choice(["random", "random colour"]))]),
    ]
    try:
        for step in rng.sample(steps, rng.randint(0, 4)):
            how = rng.choice(list(Backend)), MaskRules(Backend.PILLOW, 9), rng.choice(list(Library))
            builder = builder.after(Configured(step, "", *how))
        program, shape = builder.build(planar=rng.random() < 0.5), form.shape(side(), side())
        plan = program.plan(np.array([shape[1:] if form.planar else shape[:2]]), Request.of(np.zeros(1), seed))
        if program.work_bytes(plan) > ROOM:
            continue
        if seed % 5 == 0:
            program = program.for_masks(form, planar=rng.random() < 0.5, as_int64=seed % 2 and plan.pixels < 1 << 19)
        image = source(int(np.prod(shape)))
        image[:] = np.random.default_rng(seed).integers(0, 256, len(image))
        images = Images.of([image.reshape(shape)], form)
        module._local.work = work(program.work_bytes(plan))
        module.MAX_CACHED_BYTES = 1 << 30
        usual = program.execute(plan, images, Resources(result)).tobytes()
        module.MAX_CACHED_BYTES = 0
        assert program.execute(plan, images, Resources(result)).tobytes() == usual
        ran += 1
    except Error:
        pass
assert ran > 4000
""")


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("value", [-1, 10**6, 2**31, 2**62, -(2**63)])
def test_a_damaged_index_is_an_error(tmp_path, converted, column, value):
    path = converted(numbered_parquet(tmp_path / "a.parquet", make=varied)).path
    np.memmap(f"{path}/train/image/index/c.0.0", np.int64, shape=(20, 4))[7, column] = value
    with pytest.raises(fastimg.StoreError, match="item 7"):
        list(fastimg.Loader(fastimg.open(path), 20, transform=[augment.Resize((4, 4))]))
    with pytest.raises(fastimg.StoreError, match="item 7"):
        fetched(fastimg.FastImageDataset(path, transform=lambda image: image.resize((4, 4)).tobytes()))


def test_two_parts_of_kernels_cannot_share_a_name():
    """Code that two processes had cached would call whichever was loaded first."""
    from fastimg.augment.kernels.jit import part

    def adding(amount):
        return lambda number: number + amount

    part(adding(1), 1), part(adding(2), 2)
    with pytest.raises(ValueError, match="two parts of kernels are named"):
        part(adding(3), 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_round_as_torch_does(dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFFF000, bits & 0xFFFF8000]).view(np.float32)
    values = np.append(values[~np.isnan(values)], np.float32([0, np.inf, -np.inf, 65519.9, 65520]))
    program = compile_steps([augment.ToDtype(dtype)], ImageFormat("float32", 1, True), planar=True)
    ours = program.apply(values.reshape(1, 1, -1))
    assert_same(
        ours.view(np.int16).ravel(), torch.from_numpy(values).to(getattr(torch, dtype)).view(torch.int16)
    )


@pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT",
    reason="reads AVX2 assembly",
)
def test_the_inner_loops_are_vectorised():
    printed = python("""
from fastimg.augment.kernels import calls, jit, resize, views
from fastimg.augment.op import Parameters, record_dtype
from fastimg.augment.ops.dtype import Formula
import numba
view = numba.typeof(views.View(*range(8)))
taps, number = numba.typeof(resize.Taps(0, 0, 0)), numba.int64
records = [numba.from_dtype(record_dtype(kind)) for kind in (Formula, Parameters)]
for function, types in [(jit.part(Formula.run), (*records, *calls.RUN_ARGUMENTS)),
        (views._split_rgb, (number,) * 5), (resize._pass_down, (view, view, number, taps))]:
    function.compile(types)
    print(function.inspect_asm(types), "=====")
""")
    for assembly, instruction in zip(
        printed.split("====="),
        (r"(?s)vfmadd\d+ps[^\n]*[yz]mm.*vmovntps", r"vpshufb|vperm\w*b", r"vpmaddubsw.*[yz]mm"),
        strict=False,
    ):
        assert re.search(instruction, assembly)


def test_kernels_are_cached_outside_the_package():
    kernels()
    before = set(Path(fastimg.__file__).parent.rglob("*.nb[ci]"))
    code = "from fastimg.augment.program import kernels; stats = kernels().execute.stats"
    code += "; print(len(stats.cache_hits), len(stats.cache_misses))"
    assert python(code).split() == ["1", "0"]
    assert not before


def test_kernels_that_have_long_been_unused_are_removed(tmp_path):
    from fastimg.augment.kernels import jit

    ages = {"a" * 16: 99, "b" * 16: 99, "c" * 16: 1, "notes": 99}
    for name, days in ages.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "lock").touch()
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    jit._prune_beside(str(tmp_path / ("a" * 16)))
    assert {path.name for path in tmp_path.iterdir()} == set(ages) - {"b" * 16}


def test_the_portable_kernels_give_pillows_bytes():
    """They are what a processor without AVX2 runs."""
    python(
        """
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from fastimg import augment as a
from fastimg.augment.builder import compile_steps
from fastimg.augment.distribution import Distribution
from fastimg.augment.formats import ImageFormat
from fastimg.augment.kernels import jit
from fastimg.augment.ops.adjustment import Adjust
from fastimg.augment.ops.blur import BoxBlurs
from fastimg.augment.ops.colour import PillowHue, Saturation

assert "avx" not in jit.cpu_target.target_context.codegen().magic_tuple()[2]
def turned(image):
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda level: (level + 51) % 256), *rest]).convert("RGB")
fixed, rng = Distribution.fixed, np.random.default_rng(0)
pairs = [
    *((a.Resize((h, w), name), lambda image, size=(w, h), kind=kind: image.resize(size, kind))
      for h, w in [(9, 70), (101, 33), (40, 140)] for name, kind in [("bilinear", 2), ("bicubic", 3)]),
    *((Adjust(BoxBlurs, fixed(r)), lambda image, r=r: image.filter(ImageFilter.GaussianBlur(r)))
      for r in (0.7, 1.9, 6)),
    *((Adjust(Saturation, fixed(f)), lambda image, f=f: ImageEnhance.Color(image).enhance(f)) for f in (0.5, 1.37)),
    (Adjust(PillowHue, fixed(0.2)), turned),
    (a.RandomEqualize(1), ImageOps.equalize),
]
programs = [compile_steps([step], ImageFormat("uint8", 3, False), planar=False) for step, _ in pairs]
for size in [(5, 7), (64, 47), (90, 121)]:
    pixels = rng.integers(20, 230, (*size, 3), np.uint8)
    for program, (step, with_pillow) in zip(programs, pairs):
        gaps = np.abs(program.apply(pixels).astype(int) - np.asarray(with_pillow(Image.fromarray(pixels))))
        assert gaps.max() <= (with_pillow is turned and not jit.IS_X86), step
""",
        timeout=400,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_DIR=os.path.join(os.environ["NUMBA_CACHE_DIR"], "portable"),
    )


def test_another_process_compiles_the_wanted_ops(tmp_path):
    python(
        """
from fastimg.augment.kernels import calls, jit
from fastimg.augment.op import wanted_ops
from fastimg.augment.ops.levels import Posterize, SolarizeAdd

calls.usable_cores = lambda: 2
for helpers in (1, 0):  # the second time, there is nothing to do
    wanted_ops.update(dict.fromkeys([Posterize, SolarizeAdd]))
    calls.start_helpers()
    assert [helper.wait() for helper in calls._helpers] == [0] * helpers
calls.compile_op(Posterize, "run"), calls.compile_op(SolarizeAdd, "plan")
assert [callback.cache_hits for callback in jit._callbacks] == [1, 1]
""",
        NUMBA_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.parametrize("size", [(16, 12), (15, 7)])
def test_floats_are_split_into_planes_past_the_cache(size, monkeypatch):
    monkeypatch.setattr("fastimg.augment.program.MAX_CACHED_BYTES", 0)
    form, images = (
        ImageFormat("float32", 3, False),
        np.random.default_rng(0).random((5, *size, 3), np.float32),
    )
    program, given, room = (
        compile_steps([], form, planar=True),
        Images.of(list(images), form),
        np.empty(1 << 16, "u1"),
    )
    for offset in (0, 4):
        aligned = room[-room.ctypes.data % 64 + offset :]
        plan = program.plan(given.sizes, Request.of(np.arange(5)))
        made = program.execute(plan, given, Resources(lambda count, aligned=aligned: aligned[:count]))
        assert np.array_equal(made, images.transpose(0, 3, 1, 2))
