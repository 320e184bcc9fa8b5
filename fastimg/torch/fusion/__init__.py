"""From the transforms of torchvision, timm, Pillow and transformers to checked programs of kernels."""
