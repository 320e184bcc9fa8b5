"""Rebuilds the package's sample from Debian's dataset-fashion-mnist. Run: python -m scripts.make_sample"""

from pathlib import Path

from benchmarks.mnist_data import DEBIAN_FASHION_MNIST, as_hugging_face, read_idx_folder

CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
ROWS = 2000

images, labels = read_idx_folder(DEBIAN_FASHION_MNIST)
sample = Path(__file__).parents[1] / "fastimg" / "sample" / "fashion-mnist.parquet"
as_hugging_face(images[:ROWS], labels[:ROWS], CLASSES).to_parquet(sample, batch_size=100)
