"""torchvision's steps for images with boxes, keypoints and masks."""

from sample_stores import COCO_SIZES
from torchvision import tv_tensors
from torchvision.transforms import v2

FLIP, SANITIZE = v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(3)


def random_detection_step(rng, with_boxes=True):
    size, nearest = (rng.randint(20, 80), rng.randint(20, 80)), v2.InterpolationMode.NEAREST
    fill = {tv_tensors.Mask: 255, "others": (9, 99, 199)}
    steps = [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.Pad(rng.choice([0, 3, [0, 2, 5, 1]]), fill),
        v2.RandomCrop(
            rng.choice([size, COCO_SIZES[2]]), rng.choice([None, 2]), pad_if_needed=True, fill=fill
        ),
        v2.CenterCrop(size),
        v2.Resize(rng.choice([size, size[0]]), nearest),
        v2.RandomResizedCrop(size, interpolation=nearest),
        v2.RandomZoomOut(fill, (1, 2)),
        v2.RandomResize(20, 90, nearest),
        v2.ScaleJitter(size, (0.5, 2), nearest),
        v2.RandomShortestSize([24, 48, 60], rng.choice([None, 70]), nearest),
    ]
    for_boxes = [
        *[v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(rng.choice([1, 4]), rng.choice([1, 60]))] * 2,
        v2.ClampBoundingBoxes(),
        v2.ClampKeyPoints(),
    ]
    return rng.choice(steps + for_boxes * with_boxes)
