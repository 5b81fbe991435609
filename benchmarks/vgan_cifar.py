"""VGAN with the paper's residual networks on a folder of images, such as CIFAR-10's, scored by FID.

FID needs `pip install torchmetrics[image]`, which downloads Inception's weights when first used.
"""

import pkgutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance

import pyro_ib as ib
from benchmarks.common import by_case, options, variants

SUFFIXES, BATCH = {".png", ".jpg", ".jpeg", ".bmp"}, 100
CASES = variants("VGAN", "GAN", 10.0)


def read_images(folder: Path) -> Tensor:
    """Return every image in or under ``folder`` as bytes, [images, 3, height, width]."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if len(paths) < 2:
        raise SystemExit(f"{folder} must hold at least 2 images ({', '.join(sorted(SUFFIXES))})")
    images = []
    for path in paths:
        with Image.open(path) as image:
            images.append(np.array(image.convert("RGB")))
        if images[-1].shape != images[0].shape:
            raise SystemExit(f"the images must have one size, but {path} differs from {paths[0]}")
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


class Thumbnails(nn.Module):
    """Features that need no weights, to try the command: an image averaged down to 4 × 4."""

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(images / 255, 4).flatten(1)


def judge(arguments: Namespace, real: Tensor) -> FrechetInceptionDistance:
    """Return the metric, which has seen a fixed random choice of the real images and keeps them."""
    features = pkgutil.resolve_name(arguments.features)() if arguments.features else 2048
    metric = FrechetInceptionDistance(features, reset_real_features=False, input_img_size=real.shape[1:])
    metric = metric.to(arguments.device).eval()
    chosen = torch.randperm(len(real), generator=torch.Generator().manual_seed(0))[: arguments.real]
    for rows in chosen.split(BATCH):
        metric.update(real[rows].to(arguments.device), real=True)
    return metric


def distance(metric: FrechetInceptionDistance, images: Tensor) -> float:
    """Return the distance to the real images from ones in [−1, 1]."""
    metric.reset()
    for part in images.split(BATCH):
        metric.update((127.5 * (part + 1)).round().byte().to(metric.device), real=False)
    return metric.compute().item()


def parser() -> ArgumentParser:
    parser = options(__doc__, seeds=1)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--width", type=int, default=32, help="the channels at the image's own size")
    parser.add_argument("--real", type=int, default=10_000, help="the real images to compare")
    parser.add_argument("--generated", type=int, default=5000, help="the generated images to compare")
    parser.add_argument(
        "--features",
        metavar="MODULE:NAME",
        help="makes a network from images of bytes to features, in place of Inception. The result is then "
        "not FID. benchmarks.vgan_cifar:Thumbnails needs no weights",
    )
    return parser


def main(arguments: Namespace) -> None:
    torch.set_num_threads(arguments.threads)
    real = read_images(arguments.data)
    metric = judge(arguments, real)  # Before training, so that missing weights cost no time.
    data = f"{len(real)} images of {arguments.data.resolve().name}"
    run = f"{data}, width {arguments.width}, {arguments.epochs} epochs"

    def measure(arguments: Namespace, case: str, seed: int) -> dict[str, float]:
        pair = ib.VGAN.paper(tuple(real.shape[1:]), width=arguments.width, **CASES[case])
        folder = arguments.results / "vgan_cifar" / f"{run}, {case}, seed {seed}"
        fitting = {"epochs": arguments.epochs, "seed": seed, "device": arguments.device}
        last = ib.fit(pair, real / 127.5 - 1, checkpoint=folder, **fitting).iloc[-1]
        ib.save(pair, folder / "model")
        name = "Fréchet distance (not FID)" if arguments.features else "FID"
        found = distance(metric, pair.sample(arguments.generated, seed=seed))
        return {name: found, "rate": last["rate"], "β": last["beta"]}

    features = (arguments.features or "Inception").replace(":", ".")
    title = f"{run}, {arguments.real} against {arguments.generated} in {features}"
    by_case(arguments, "vgan_cifar", title, measure, {case: case for case in arguments.cases})


if __name__ == "__main__":
    main(parser().parse_args())
