"""From the steps of torchvision and timm, and calls to Pillow and transformers, to those of `fastimg.augment`."""
