"""Trains a tiny ViT with Hugging Face's Trainer.

python examples/hf_trainer.py fastimg/sample/fashion-mnist.parquet --epochs 5
"""

import argparse
import tempfile

import numpy as np
import torch
import transformers
from torchvision import transforms as T

import fastimg


def collate(samples):
    return {
        "pixel_values": torch.stack([sample["image"] for sample in samples]),
        "labels": torch.tensor([sample["label"] for sample in samples]),
    }


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="any source with the columns image and label, and class names")
    parser.add_argument("--rows", type=int, help="use only this many images")
    parser.add_argument("--size", type=int, default=28, help="the side of the model's input")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    transformers.set_seed(0)

    # mode="RGB" does once what image.convert("RGB") would do in every epoch.
    store = fastimg.load(args.data, split="train", mode="RGB")
    rows = np.random.default_rng(0).permutation(len(store))[: args.rows]
    held_out, rest = np.split(rows, [len(rows) // 5])

    # With as_dict, transform= applies to the image column, and is fused.
    augment = T.Compose([T.RandomResizedCrop(args.size, (0.9, 1)), T.ToTensor(), T.Normalize([0.5], [0.5])])
    train = fastimg.FastImageDataset(store.select(rest), as_dict=True, transform=augment)

    # A function written for datasets' with_transform goes in batch_transform=. It is not fused.
    processor = transformers.ViTImageProcessor(size={"height": args.size, "width": args.size})

    def prepare(examples):
        return examples | {"image": processor(examples["image"], return_tensors="pt")["pixel_values"]}

    test = fastimg.FastImageDataset(store.select(held_out), batch_transform=prepare)

    config = transformers.ViTConfig(
        image_size=args.size,
        patch_size=args.size // 4,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        id2label=dict(enumerate(train.classes)),
        label2id=train.class_to_idx,
    )
    with tempfile.TemporaryDirectory() as output:
        trainer = transformers.Trainer(
            model=transformers.ViTForImageClassification(config),
            args=transformers.TrainingArguments(
                output,
                remove_unused_columns=False,  # or Trainer drops "image" before collate sees it
                num_train_epochs=args.epochs,
                per_device_train_batch_size=32,
                per_device_eval_batch_size=128,
                learning_rate=2e-3,
                logging_strategy="epoch",
                save_strategy="no",
                dataloader_pin_memory=torch.cuda.is_available(),
                report_to="none",
            ),
            data_collator=collate,
            train_dataset=train,
            eval_dataset=test,
            compute_metrics=accuracy,
        )
        trainer.train()
        print(f"test accuracy {trainer.evaluate()['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main()
