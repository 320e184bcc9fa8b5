"""Trains with Lightning on two CPU processes, and counts how often each row is seen in an epoch.

python examples/lightning_ddp.py fastimg/sample/fashion-mnist.parquet
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T

import fastimg


class Classifier(lightning.LightningModule):
    def __init__(self, inputs, classes):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, classes))
        self.rows, self.losses = [], []

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)

    def training_step(self, batch):
        images, targets = batch
        labels, rows = targets.unbind(1)
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.rows.append(rows)
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        rows = self.all_gather(torch.cat(self.rows))
        loss = self.all_gather(torch.stack(self.losses)).mean()
        self.print(
            f"epoch {self.current_epoch}: {rows.numel()} rows, {len(rows.unique())} distinct, loss {loss:.3f}"
        )
        self.rows, self.losses = [], []


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="any source with the columns image and label, and class names")
    parser.add_argument("--rows", type=int, help="use only this many images")
    parser.add_argument("--size", type=int, default=28, help="the side of the model's input")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--chunks", action="store_true", help="shuffle by chunks, as for data beyond memory")
    args = parser.parse_args()
    lightning.seed_everything(0)

    steps = T.Compose([T.Resize((args.size, args.size)), T.RandomHorizontalFlip(), T.ToTensor()])
    # Every process runs this. One converts, and the others find its result in the cache.
    dataset = fastimg.FastImageDataset(args.data, split="train", transform=steps).select(slice(args.rows))
    # Each label carries its row, for the count. An odd number of rows repeats one, to keep ranks in step.
    dataset.targets = torch.stack([dataset.targets, torch.arange(len(dataset))], dim=1)
    if args.chunks:
        loader = DataLoader(dataset, batch_size=32, sampler=fastimg.ChunkShuffleSampler(dataset, seed=0))
    else:
        loader = DataLoader(dataset, batch_size=32, shuffle=True)  # Lightning shards this itself

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(dataset[0][0].numel(), len(dataset.classes)), loader)


if __name__ == "__main__":
    main()
