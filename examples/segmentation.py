"""Trains a small segmentation network. One v2 transform moves each image and its mask together.

python examples/segmentation.py scenes --classes 3 --size 64
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import fastimg

IGNORED = 255


def block(inputs, outputs, dilation):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


@torch.no_grad()
def mean_iou(model, dataset, classes):
    model.eval()
    counts = torch.zeros(classes, classes)
    for images, masks in DataLoader(dataset, batch_size=32):
        pairs = (masks * classes + model(images).argmax(1, keepdim=True))[masks != IGNORED]
        counts += pairs.bincount(minlength=classes**2).view(classes, classes)
    return (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder or archive with images/ and masks/ in train/ and val/")
    parser.add_argument("--classes", type=int, required=True, help=f"masks hold class ids, or {IGNORED}")
    parser.add_argument("--size", type=int, default=64, help="the side of the model's input")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)

    to_tensors = [
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3),
    ]
    augment = [
        v2.Resize(args.size),
        v2.RandomCrop(args.size, padding=args.size // 8, fill={tv_tensors.Mask: IGNORED, "others": 0}),
        v2.RandomHorizontalFlip(),
    ]
    centre = [v2.Resize(args.size), v2.CenterCrop(args.size)]
    train = fastimg.FastImageDataset(
        args.data, split="train", mode="RGB", transforms=v2.Compose(augment + to_tensors)
    )
    validation = fastimg.FastImageDataset(
        args.data, split="val", mode="RGB", transforms=v2.Compose(centre + to_tensors)
    )
    print(train.explain())

    model = nn.Sequential(block(3, 16, 1), block(16, 16, 2), block(16, 16, 4), nn.Conv2d(16, args.classes, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(args.epochs):
        model.train()
        for images, masks in DataLoader(train, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            # A mask is (1, H, W), as torchvision makes it from an image, and the loss takes (H, W).
            nn.functional.cross_entropy(model(images), masks[:, 0], ignore_index=IGNORED).backward()
            optimizer.step()
        print(f"epoch {epoch}: mean IoU {mean_iou(model, validation, args.classes):.3f}")


if __name__ == "__main__":
    main()
