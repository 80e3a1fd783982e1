"""Which noise levels a sampler visits."""

import numpy as np

from denoised.model.diffusion.schedule import Floats, Schedule

# Reading x₀ from ε multiplies the network's error by σ, which a cosine schedule takes to 20,000.
HIGHEST_SIGMA = 160.0
HIGHEST_SIGMA_OF_ONE_STEP = 10.0  # With no later step to absorb that error.
KARRAS_RHO = 12  # The paper's 7 suits picture quality alone; 12 follows the exact solution 3 dB closer.


def top(schedule: Schedule, steps: int) -> float:
    """The noisiest timestep from which `steps` steps still reach a picture."""
    alone = steps == 1 and schedule.prediction_type == "epsilon"
    if schedule.score_network and not alone:  # Its top level is as low as its large pictures allow.
        return schedule.last
    return float(np.floor(schedule.timestep(HIGHEST_SIGMA_OF_ONE_STEP if alone else HIGHEST_SIGMA)))


def uniform(schedule: Schedule, steps: int, start: float) -> Floats:
    """Even strides in t, the last of which lands on the clean picture."""
    return on_chain(schedule, np.linspace(start, -1, steps + 1)[:-1])


def geometric(schedule: Schedule, steps: int, start: float) -> Floats:
    """Even strides in log σ, down to the lowest level."""
    return schedule.timestep(np.geomspace(schedule.sigma(start), schedule.sigma(0), steps))


def karras(schedule: Schedule, steps: int, start: float) -> Floats:
    """Even strides in σ^(1/ρ) (Karras et al. 2022, eq. 5); the lowest level is not worth an evaluation."""
    high, low = schedule.sigma([start, 0]) ** (1 / KARRAS_RHO)
    return on_chain(schedule, schedule.timestep(np.linspace(high, low, steps + 1)[:-1] ** KARRAS_RHO))


def as_diffusers(schedule: Schedule, steps: int) -> Floats | None:
    """diffusers' timesteps at the counts where they are sound: from 10 up, dividing the chain."""
    length = schedule.num_train_timesteps
    if steps == length:
        return np.arange(schedule.last, -1.0, -1)
    stride, remainder = divmod(length, steps)
    if steps < 10 or remainder or schedule.steps_offset >= stride:
        return None
    if schedule.timestep_spacing == "linspace":
        return np.linspace(0, schedule.last, steps).round()[::-1].copy()
    first = stride - 1 if schedule.timestep_spacing == "trailing" else schedule.steps_offset
    return np.arange(first, float(length), stride)[::-1].copy()


def by_spacing(schedule: Schedule, steps: int, spacing: str) -> Floats | None:
    """diffusers' timesteps at any count, wherever they start from enough noise and not from too much."""
    length = schedule.num_train_timesteps
    if spacing == "linspace":
        timesteps = np.linspace(0, schedule.last, steps)[::-1].copy()
    elif spacing == "trailing":
        timesteps = (length - np.arange(steps) * (length / steps)).round() - 1
    elif length % steps > length // 10:  # Its whole strides would leave out the top of the chain.
        return None
    else:
        timesteps = np.arange(steps - 1.0, -1, -1) * (length // steps) + schedule.steps_offset
    is_too_noisy = schedule.prediction_type == "epsilon" and schedule.sigma(timesteps[0]) > HIGHEST_SIGMA
    is_sound = length // 2 <= timesteps[0] <= schedule.last and not is_too_noisy and not schedule.exploding
    return timesteps if is_sound else None


def on_chain(schedule: Schedule, timesteps: Floats) -> Floats:
    """Round to the timesteps that the network was trained on, pushing apart any that would coincide."""
    if schedule.continuous:
        return np.maximum(timesteps, np.linspace(1, 0, len(timesteps)))
    below = np.arange(len(timesteps))[::-1]  # How many steps must still fit under each.
    slack = np.clip(timesteps.round() - below, 0, schedule.last - below[0])
    return np.minimum.accumulate(slack) + below
