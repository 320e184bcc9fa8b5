"""A usual torchvision script for MNIST. Only the lines that make the datasets are fastimg's.

python examples/mnist.py /usr/share/datasets/fashion-mnist --rows 10000
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, random_split
from torchvision import transforms

import fastimg


@torch.no_grad()
def accuracy(model, dataset):
    model.eval()
    right = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(dataset, batch_size=500))
    return right / len(dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="28×28 grey images with train and test splits, such as ylecun/mnist")
    parser.add_argument("--rows", type=int, help="use only this many training images")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(0)

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    # These were torchvision.datasets.MNIST(args.data, train=..., download=True, transform=transform).
    train = fastimg.FastImageDataset(args.data, split="train", transform=transform)
    test = fastimg.FastImageDataset(args.data, split="test", transform=transform)

    train, validation = random_split(Subset(train, range(len(train))[: args.rows]), [0.9, 0.1])
    loader = DataLoader(train, batch_size=64, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, len(test.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        print(f"epoch {epoch}: validation accuracy {accuracy(model, validation):.3f}")
    print(f"test accuracy {accuracy(model, test):.3f}")


if __name__ == "__main__":
    main()
