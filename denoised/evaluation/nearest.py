"""Each sample's nearest training pictures, to expose copying."""

import torch
from torch import Tensor

from denoised.data.dataset import Dataset

NEIGHBOURS = 5
_CHUNK_VALUES = 2**24


def beside_nearest(samples: Tensor, dataset: Dataset, rows: int = 16) -> Tensor:
    """The samples that come closest to the data, each followed by its neighbours by distance in pixels."""
    distances, indices = torch.empty(len(samples), 0), torch.empty(len(samples), 0, dtype=torch.long)
    chunk = max(_CHUNK_VALUES // max(samples[0].numel(), len(samples)), 1)
    for first in range(0, len(dataset), chunk):
        pictures = torch.from_numpy(dataset.images(slice(first, first + chunk)))
        distances = torch.cat([distances, torch.cdist(samples.flatten(1), pictures.flatten(1))], dim=1)
        indices = torch.cat([indices, torch.arange(first, first + len(pictures)).expand(len(samples), -1)], dim=1)
        distances, best = distances.topk(min(NEIGHBOURS, distances.shape[1]), largest=False)
        indices = indices.gather(1, best)
    # A copy is much nearer to one picture than to the others, unless the data itself repeats that picture.
    by_contrast, by_distance = (distances[:, 0] / distances[:, -1].clamp_min(1e-6)).argsort(), distances[:, 0].argsort()
    suspects = list(dict.fromkeys(torch.stack([by_contrast, by_distance], dim=1).flatten().tolist()))[:rows]
    return torch.stack(
        [torch.cat([samples[i, None], torch.from_numpy(dataset.images(indices[i].numpy()))]) for i in suspects]
    )
