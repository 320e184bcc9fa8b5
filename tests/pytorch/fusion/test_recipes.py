"""Public training recipes, written as their authors write them, are fused whole."""

import os

import pytest
import torch
import transformers
from helpers import pixels, python
from other_recipes import BATCH_RECIPES, OTHER_RECIPES, with_processor
from parity import from_seed, is_fused
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from fastimg import FastImageDataset, Loader
from fastimg.torch import recipes

RECIPES = {
    **{name: ("transform", make) for name, make in (*recipes.RECIPES.items(), *OTHER_RECIPES.items())},
    **{name: ("batch_transform", make) for name, make in BATCH_RECIPES.items()},
}
MODELS = ("google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small")


@pytest.fixture
def photos(converted):
    return converted(
        {"image": [pixels(row, (40 + row, 50 - 2 * row, 3)) for row in range(8)], "label": range(8)}
    )


@pytest.mark.parametrize("name", RECIPES)
def test_the_recipes_are_wholly_fused_and_give_the_librarys_batches(photos, name):
    argument, make = RECIPES[name]
    dataset = FastImageDataset(photos, **{argument: make(28)})
    unfused = FastImageDataset(photos, fuse=False, **{argument: make(28)})
    for options in ({}, {"num_workers": 1}):
        (ours, states), (theirs, their_states) = (
            from_seed(1, lambda own=own, options=options: list(DataLoader(own, 3, True, **options)))
            for own in (dataset, unfused)
        )
        assert states == their_states
        for one, other in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
            # A level, normalised. Only after an op that is a level off can another widen that, in a few pixels.
            assert one.shape == other.shape and ((one.float() - other).abs() < 0.02).float().mean() > 0.98
    list(Loader(dataset, 8))
    assert is_fused(dataset), dataset.explain()


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors")
    code = f"""
from huggingface_hub import hf_hub_download
try:
    for model in {MODELS}:
        for name in ("config.json", "preprocessor_config.json"):
            hf_hub_download(model, name, local_dir={str(folder)!r} + "/" + model, token=False)
except Exception as error:
    print(type(error).__name__)
"""
    if failure := python(code, HF_ENDPOINT=os.environ["CALLERS_HF_ENDPOINT"]):
        pytest.skip(f"the processors could not be downloaded: {failure}")
    return folder


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("backend", ["torchvision", "pil"])
def test_image_processors_are_fused_and_right(photos, settings, model, backend):
    processor = transformers.AutoImageProcessor.from_pretrained(settings / model, backend=backend)
    level = 1.01 / 255 / min(processor.image_std) * (backend == "torchvision")
    for prepare in (with_processor(processor), lambda rows: processor(rows["image"])):
        dataset, unfused = (
            FastImageDataset(photos, batch_transform=prepare, fuse=fuse) for fuse in (True, False)
        )
        expected = list(DataLoader(unfused, 5, collate_fn=list))
        torch.testing.assert_close(
            list(DataLoader(dataset, 5, collate_fn=list)), expected, rtol=0, atol=level
        )
        assert is_fused(dataset), dataset.explain()


class InvertingProcessor(transformers.ViTImageProcessor):
    def rescale_and_normalize(self, *arguments):
        return -super().rescale_and_normalize(*arguments)


def test_other_processors_and_options_give_their_own_result(photos):
    padding = transformers.BitImageProcessor(
        size={"shortest_edge": 20}, crop_size={"height": 24, "width": 24}
    )
    plain = transformers.ViTImageProcessor(size={"height": 9, "width": 9})

    def edited(images):
        plain.image_mean = (len(images) / 9,) * 3
        return plain(images)

    for process in (InvertingProcessor(), padding, edited, lambda images: plain(images, do_resize=False)):
        ours, theirs = (
            FastImageDataset(
                photos, batch_transform=lambda rows, process=process: process(rows["image"]), fuse=fuse
            )
            for fuse in (True, False)
        )
        batches = (list(DataLoader(dataset, 5, collate_fn=list)) for dataset in (ours, theirs))
        torch.testing.assert_close(*batches, rtol=0, atol=0.008)


def test_convnexts_processor_does_not_crop_from_384_up(photos):
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 384})
    ours, theirs = (
        FastImageDataset(photos, batch_transform=lambda rows: processor(rows["image"]), fuse=fuse)
        for fuse in (True, False)
    )
    batches = (list(DataLoader(dataset, 5, collate_fn=list)) for dataset in (ours, theirs))
    torch.testing.assert_close(*batches, rtol=0, atol=1.01 / 255 / min(processor.image_std))
    assert is_fused(ours), ours.explain()
