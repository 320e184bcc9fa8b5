"""An ImageNet training script as they are usually written. Only the import of ImageFolder is fastimg's.

python examples/imagenet.py /data/imagenet --arch resnet18 --workers 4
"""

import argparse
import os
import time

import torch
from torch.utils.data import DataLoader
from torchvision import models, transforms

from fastimg import ImageFolder  # was: from torchvision.datasets import ImageFolder


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder with train/CLASS/*.jpg and val/CLASS/*.jpg")
    parser.add_argument("--arch", default="resnet18")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--workers", type=int, default=4)
    return parser.parse_args()


def train(loader, model, optimizer, device):
    """Returns the mean loss, and the seconds spent waiting for data."""
    model.train()
    total, waited, asked = 0.0, 0.0, time.perf_counter()
    for images, labels in loader:
        waited += time.perf_counter() - asked
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total, asked = total + loss.item(), time.perf_counter()
    return total / len(loader), waited


@torch.no_grad()
def validate(loader, model, device):
    model.eval()
    loss = right = 0.0
    for images, labels in loader:
        scores = model(images.to(device)).cpu()
        loss += torch.nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        right += (scores.argmax(1) == labels).sum().item()
    return f"validation loss {loss / len(loader.dataset):.6f}, accuracy {right / len(loader.dataset):.3f}"


def main():
    args = parse_arguments()
    torch.manual_seed(0)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator or "cpu"

    to_tensor = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    augmenting = [transforms.RandomResizedCrop(args.size), transforms.RandomHorizontalFlip()]
    centring = [transforms.Resize(args.size * 8 // 7), transforms.CenterCrop(args.size)]
    train_set = ImageFolder(os.path.join(args.data, "train"), transforms.Compose(augmenting + to_tensor))
    val_set = ImageFolder(os.path.join(args.data, "val"), transforms.Compose(centring + to_tensor))
    options = {"batch_size": args.batch_size, "num_workers": args.workers, "pin_memory": bool(accelerator)}
    train_loader = DataLoader(train_set, shuffle=True, drop_last=True, **options)
    val_loader = DataLoader(val_set, **options)

    model = models.get_model(args.arch, num_classes=len(train_set.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    print(f"before training: {validate(val_loader, model, device)}")
    for epoch in range(args.epochs):
        loss, waited = train(train_loader, model, optimizer, device)
        schedule.step()
        print(
            f"epoch {epoch}: loss {loss:.6f}, {waited:.1f} s waiting for data; {validate(val_loader, model, device)}"
        )


if __name__ == "__main__":
    main()
