"""Fine-tunes timm's ResNet-18 on a tar of photos, with timm's own transforms.

python examples/timm_finetune.py photos.tar --size 128
"""

import argparse

import timm
import torch
from torch.utils.data import DataLoader

import fastimg


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a tar, zip or folder of train/CLASS/*.jpg and val/CLASS/*.jpg")
    parser.add_argument("--size", type=int, default=224, help="the side of the model's input")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

    # Raw pixels are large, so they are stored little larger than the model takes them.
    stored = {"resize": args.size * 8 // 7, "mode": "RGB"}
    train = fastimg.FastImageDataset(args.data, split="train", **stored)
    validation = fastimg.FastImageDataset(args.data, split="val", **stored)

    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=not args.from_scratch, num_classes=len(train.classes)
    ).to(device)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, args.size, args.size)}
    train.transform = timm.data.create_transform(**config, is_training=True)
    validation.transform = timm.data.create_transform(**config)
    print(train.explain(), validation.explain(), sep="\n\n")

    loader = DataLoader(train, batch_size=32, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(args.epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            guesses = [model(images.to(device)).argmax(1).cpu() for images, _ in DataLoader(validation, 64)]
        accuracy = (torch.cat(guesses) == validation.targets).float().mean()
        print(f"epoch {epoch}: validation accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
