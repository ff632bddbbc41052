"""A folder of JPEGs for each class, kept as JPEGs in a store, decoded and augmented by the loader's threads."""

import os

import inputs
import numpy as np
import torch
from PIL import Image

import dz

SIDE, CROP = 40, 32


def crop_and_dim(batch, rng):
    """A random crop and brightness for each image, as floats with the channels first."""
    corners = rng.integers(0, SIDE - CROP + 1, (len(batch["image"]), 2))
    crops = [
        image[top : top + CROP, left : left + CROP] for image, (top, left) in zip(batch["image"], corners, strict=True)
    ]
    brightness = rng.uniform(0.8, 1.2, (len(crops), 1, 1, 1)).astype(np.float32)
    return {**batch, "image": scaled(np.stack(crops)) * brightness}


def scaled(images):
    return np.ascontiguousarray(np.moveaxis(images, -1, 1), np.float32) / 255 - 0.5


arguments = inputs.parser(__doc__, "3MB").parse_args()
folder, rng = inputs.folder(arguments, "photos"), np.random.default_rng(0)
for kind in inputs.STRIPES:
    os.makedirs(f"{folder}/{kind}", exist_ok=True)
    for number in range(arguments.size // 10_000):
        size = rng.integers(80, 100, 2).tolist()
        Image.fromarray(inputs.striped(kind, rng)).resize(size).save(f"{folder}/{kind}/{number}.jpg")

store = (
    dz.read_images(f"{folder}/{{label}}/*.jpg")
    .target("label")
    .split({"train": 0.8, "val": 0.2}, stratify="label")
    .encode("label")
    .decode_image("image", SIDE)
    .shuffle(seed=0)
    .write(f"{folder}.zarr", "overwrite", compact=True)
)
print(store)

torch.manual_seed(0)
nn, classes = torch.nn, store.fields["label"].categories
model = nn.Sequential(
    nn.Conv2d(3, 8, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, len(classes))
)
optimizer = torch.optim.Adam(model.parameters(), 0.02)
train = store["train"].loader(8, shuffle=True, transform=crop_and_dim).torch("image", "label")
val = (
    store["val"]
    .loader(64, transform=lambda batch, rng: {**batch, "image": scaled(batch["image"])})
    .torch("image", "label")
)
for _ in range(arguments.epochs):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in val)
    print(f"validation accuracy {right / len(store['val']):.3f}")
