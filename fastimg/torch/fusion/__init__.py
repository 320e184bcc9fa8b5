"""Fusion: translates the transforms of torchvision, timm, Pillow and transformers into checked kernel programs."""
