"""The weights, their average and their optimiser, and one step of training.

A step's randomness depends on the seed and its number alone, so a resumed run repeats an unbroken one.
"""

import copy
import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from denoised.data.dataset import Dataset
from denoised.errors import UserError
from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.layers import Resnet
from denoised.model.networks.unet import UNet
from denoised.training import objective
from denoised.training.network import Conditioned, repeatable
from denoised.training.optimiser import Optimiser
from denoised.training.plan import Plan

LABEL_DROPOUT = 0.1
WARM_UP_STEPS = 50
DECAY_FROM_STEP = 500  # Then as 1/√step, which needs no knowledge of when the run will end.
AVERAGE_POWER = 6  # Step t weighs t⁶ in the average, so it spans the last fifth or so of any run.


class Trainer:
    def __init__(
        self,
        plan: Plan,
        dataset: Dataset,
        device: torch.device,
        base: Checkpoint | None,
        compiled: bool = False,
    ) -> None:
        self.plan, self.dataset, self.device = plan, dataset, device
        self.unet = _initial_unet(plan, base).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = copy.deepcopy(self.unet).eval().requires_grad_(False)
        self.optimiser = Optimiser(self.unet)
        self.losses: list[float] = []
        self._network: nn.Module = Conditioned(self.unet, plan.uses_bf16(device), compiled)
        self._rank, self._ranks = 0, 1
        if distributed.is_initialized():
            self._rank, self._ranks = distributed.get_rank(), distributed.get_world_size()
            self._network = DistributedDataParallel(self._network)
        self._order = lru_cache(maxsize=2)(self._shuffle)

    @property
    def checkpoint(self) -> Checkpoint:
        """What is served."""
        return Checkpoint(self.average, self.plan.schedule, self.plan.metadata)

    def step(self) -> None:
        with repeatable(self.device):
            self._step()

    def _step(self) -> None:
        number = len(self.losses) + 1
        x0, labels, timesteps, noise = self._batch(number)
        times = x0.new_tensor(timesteps)
        loss = objective.loss(self.plan.schedule, lambda x: self._network(x, times, labels), x0, timesteps, noise)
        self.unet.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0, foreach=True).isfinite():
            raise UserError(
                f"training diverged at step {number}; start again in a new --out with a lower --learning-rate"
            )
        pace = min(number / WARM_UP_STEPS, 1, math.sqrt(DECAY_FROM_STEP / number))
        self.optimiser.step(self.plan.flags.learning_rate * pace)
        with torch.no_grad():  # Karras et al. 2024, eq. 2
            share = 1 - (1 - 1 / number) ** (AVERAGE_POWER + 1)
            torch._foreach_lerp_(list(self.average.parameters()), list(self.unet.parameters()), share)
        self.losses.append(loss.item())

    def state(self) -> dict[str, Tensor]:
        tensors = {"losses": torch.tensor(self.losses), **self.optimiser.state()}
        for (name, weight), average in zip(self.unet.named_parameters(), self.average.parameters(), strict=True):
            tensors |= {f"weight/{name}": weight, f"average/{name}": average}
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.losses = tensors["losses"].tolist()
        self.optimiser.restore(tensors)
        for (name, weight), average in zip(self.unet.named_parameters(), self.average.parameters(), strict=True):
            weight.copy_(tensors[f"weight/{name}"])
            average.copy_(tensors[f"average/{name}"])

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.plan.flags.seed, 0, epoch]).permutation(len(self.dataset))

    def _batch(self, number: int) -> tuple[Tensor, Tensor, np.ndarray, Tensor]:
        """This process's share of step `number`'s batch, which is the same however many processes there are."""
        size, random = self.plan.flags.batch, np.random.default_rng([self.plan.flags.seed, 1, number])
        mine = slice(self._rank, None, self._ranks)
        places = (divmod(place, len(self.dataset)) for place in range((number - 1) * size, number * size)[mine])
        indices = np.array([self._order(epoch)[place] for epoch, place in places])
        images, labels = self.dataset.images(indices), self.dataset.labels[indices]
        flipped, dropped = random.random((2, size))[:, mine]
        if self.plan.flags.flip:
            images[flipped < 0.5] = images[flipped < 0.5, :, :, ::-1]
        labels[dropped < LABEL_DROPOUT] = len(self.dataset.classes)
        timesteps = objective.draw_timesteps(self.plan.schedule, size, random)[mine]
        torch.manual_seed(int(random.integers(2**32)))
        noise = torch.randn(size, *images.shape[1:], device=self.device)[mine]
        torch.manual_seed(int(random.integers(2**31)) + self._rank)  # For dropout.
        return (
            torch.from_numpy(images).to(self.device),
            torch.from_numpy(labels).to(self.device),
            timesteps,
            noise,
        )


@torch.no_grad()
def _initial_unet(plan: Plan, base: Checkpoint | None) -> UNet:
    torch.manual_seed(plan.flags.seed)
    unet = UNet(plan.architecture)
    if base is None:
        for layer in [
            unet.conv_out,
            *(module.conv2 for module in unet.modules() if isinstance(module, Resnet)),
        ]:
            for parameter in layer.parameters():
                parameter.zero_()  # Each block starts as the identity, which speeds up the first steps.
        return unet
    tensors = base.unet.state_dict()
    known = tensors.pop("class_embedding.weight", None)
    unet.load_state_dict(tensors, strict=False)
    # New classes start from no class in particular; those that the base model knows keep their meaning.
    neutral = 0 if known is None else known.mean(dim=0) if base.null_label is None else known[base.null_label]
    if unet.class_embedding is None:
        unet.time_embedding.linear_2.bias.add_(neutral)
        return unet
    unet.class_embedding.weight[:] = neutral
    for index, name in enumerate(plan.metadata.classes or ()):
        if known is not None and name in base.classes:
            unet.class_embedding.weight[index] = known[base.classes.index(name)]
    return unet
