"""Serve models trained on Fashion-MNIST: do they draw the class asked for, and as well as their whole chain does?"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.classifier import train_classifier
from denoised.data import dataset as datasets
from denoised.evaluation.distances import Features, kernel_distance
from denoised.model import codec
from denoised.pictures import png
from tests.deployment import Deployment

CLASSES = 10
REAL_PICTURES = 2000
SHOWN_PER_MODEL = 20


def read(path, split):
    with datasets.opened(path, split) as source:
        dataset = datasets.prepare(source, (28, 28), 1)
    return torch.from_numpy(dataset.images(slice(None))), torch.from_numpy(dataset.labels)


def draw(client, per_class, **fields):
    """The pictures, which take the classes in turn; their labels; and the sampler that drew them."""
    jobs = (client.submit(label=k, n=per_class, seed=k * per_class, **fields) for k in range(CLASSES))
    files = [client.pictures(job) for job in jobs]
    pixels = np.array([[png.decode(file) for file in one_class] for one_class in files])
    images = torch.from_numpy(pixels).permute(1, 0, 4, 2, 3).flatten(0, 1) / 127.5 - 1
    sampler = "{sampler}, {steps} steps".format(**png.provenance(files[0][0])["request"])
    return images, torch.arange(CLASSES).repeat(per_class), sampler


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--per-class", type=int, default=100, help="pictures from the default sampler")
    parser.add_argument("--chain-per-class", type=int, default=20, help="pictures from the whole chain; 0 skips it")
    parser.add_argument("--sheet", type=Path, default=Path("docs/images/fashion.png"))
    options = parser.parse_args()
    classifier, features = train_classifier(*read(options.data, "train")), Features(torch.device("cpu"))
    test_images, test_labels = read(options.data, "test")
    real = features(test_images[:REAL_PICTURES])

    def report(name, images, labels, source):
        agreement = (classifier(images).argmax(dim=1) == labels).float().mean()
        distance = kernel_distance(features(images), real)
        print(f"{name:10}{source:22}{agreement:6.1%}  KID {distance.value:5.1f} ± {distance.error:.1f}", flush=True)

    others = slice(REAL_PICTURES, 2 * REAL_PICTURES)
    report("real", test_images[others], test_labels[others], "other test pictures")
    shown = []
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        deployment.start_redis()
        deployment.start_worker(*(model.resolve() for model in options.models))
        client = deployment.start_api().client
        for name in (model.name for model in options.models):
            images, labels, sampler = draw(client, options.per_class, model=name)
            report(name, images, labels, sampler)
            shown.append(images[:SHOWN_PER_MODEL])
            if options.chain_per_class:
                report(name, *draw(client, options.chain_per_class, model=name, sampler="ddpm"))
    doubled = torch.nn.functional.interpolate(torch.cat(shown), scale_factor=2)
    options.sheet.write_bytes(codec.sheet(doubled, SHOWN_PER_MODEL))


if __name__ == "__main__":
    main()
