"""Data whose score is known exactly: each value is drawn alone from a mixture of Gaussians."""

import torch

from denoised.model.diffusion.forward import per_image
from denoised.model.diffusion.schedule import Schedule

SCHEDULES = {
    "ddpm": Schedule(clip_sample=False),
    "cosine": Schedule(beta_schedule="squaredcos_cap_v2", clip_sample=False),
    "ncsn": Schedule(process="ncsn", num_train_timesteps=200, clip_sample=False),
    "vp-sde": Schedule(process="vp-sde", clip_sample=False),
    "ve-sde": Schedule(process="ve-sde", clip_sample=False),
}


class Mixture:
    def __init__(self, weights=(0.3, 0.7), means=(-0.5, 0.4), deviations=(0.08, 0.12)):
        self.weights, self.means, self.deviations = (torch.tensor(v).double() for v in (weights, means, deviations))

    def distribution(self):
        parts = torch.distributions.Normal(self.means, self.deviations)
        return torch.distributions.MixtureSameFamily(torch.distributions.Categorical(self.weights), parts)

    def network(self, schedule):
        """The ε that a perfect network would predict."""

        def epsilon(x, timesteps, _):
            level, x = schedule.level(timesteps), x.double()
            a, s = per_image(level.a, x)[..., None], per_image(level.s, x)[..., None]
            miss, variance = x[..., None] - a * self.means, (a * self.deviations) ** 2 + s**2
            shares = (self.weights.log() - variance.log() / 2 - miss**2 / variance / 2).softmax(dim=-1)
            return (shares * s * miss / variance).sum(dim=-1).float()

        return epsilon
