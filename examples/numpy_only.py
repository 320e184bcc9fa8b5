"""Softmax regression in NumPy, with fused augmentation. It needs no torch.

python examples/numpy_only.py fastimg/sample/fashion-mnist.parquet
"""

import argparse

import numpy as np

import fastimg
from fastimg import augment


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="any source with the columns image and label, and class names")
    parser.add_argument("--rows", type=int, help="use only this many images")
    parser.add_argument("--size", type=int, default=28, help="the side of the model's input")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    store = fastimg.load(args.data, split="train", mode="L", resize=(args.size, args.size))
    rows = np.random.default_rng(0).permutation(len(store))[: args.rows]
    held_out, rest = np.split(rows, [len(rows) // 5])
    to_floats = [augment.ToDtype("float32", scale=True), augment.Normalize(0.5, 0.5)]
    train = fastimg.Loader(
        store.select(rest), 64, shuffle=True, seed=0, transform=[augment.RandomHorizontalFlip(), *to_floats]
    )
    test = fastimg.Loader(store.select(held_out), 500, transform=to_floats)

    weights = np.zeros((args.size**2, len(store.classes)), np.float32)
    for epoch in range(args.epochs):
        for batch in train:
            inputs = batch["image"].reshape(-1, len(weights))
            scores = inputs @ weights
            errors = np.exp(scores - scores.max(1, keepdims=True))
            errors /= errors.sum(1, keepdims=True)
            errors[np.arange(len(inputs)), batch["label"]] -= 1
            weights -= 0.02 * inputs.T @ errors / len(inputs)

        right = sum(
            ((batch["image"].reshape(-1, len(weights)) @ weights).argmax(1) == batch["label"]).sum()
            for batch in test
        )
        print(f"epoch {epoch}: test accuracy {right / len(held_out):.3f}")


if __name__ == "__main__":
    main()
