"""Search for the timesteps at which a few-step table evaluates the network."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from denoised.model.diffusion.schedule import Floats, Schedule
from denoised.model.sampling import timesteps as grids

# A curve is four numbers: log σ at the first and at the last evaluation, and the sizes of a half and of a whole
# sine wave that bend the line between them.
FIRST_GUESS = np.array([3.37, -2.45, 0.17, -0.44])
FIRST_GUESS_STEPS = 6  # The step count that the guess suits.
GROWTH_PER_LOG_STEPS = np.array([0.6, -1.6, 0, 0])  # More steps reach further at both ends.
FIRST_STRIDES = np.array([0.5, 0.3, 0.2, 0.12])
ROUNDS = 2  # The strides are halved after each.
TRIALS = 1 + ROUNDS * 2 * len(FIRST_STRIDES)  # For one step count.
# From higher up, the last mix can only add texture evenly. That scores as well in PSNR, but leaves a faint
# grain on smooth surfaces, which a feature network sees at once.
HIGHEST_LAST_SIGMA = 0.09
# Tuning teaches the last evaluation where texture belongs. The default model's best four steps end near this.
HIGHEST_LAST_SIGMA_IF_TUNED = 0.31


def search(
    schedule: Schedule,
    sigmas: Floats,
    step_counts: Sequence[int],
    highest_last_sigma: float,
    score: Callable[[list[float]], float],
) -> Iterator[list[float]]:
    """The best timesteps found for each step count, the fewest first. They stay within the range of `sigmas`."""
    curve, previous = FIRST_GUESS, FIRST_GUESS_STEPS
    for steps in sorted(step_counts):

        def timesteps_on(curve: Floats, steps: int = steps) -> list[float]:
            return _timesteps(schedule, sigmas, steps, curve, highest_last_sigma)

        guess = curve + GROWTH_PER_LOG_STEPS * math.log(steps / previous)
        curve, previous = _climb(guess, lambda candidate: score(timesteps_on(candidate))), steps
        yield timesteps_on(curve)


def _timesteps(schedule: Schedule, sigmas: Floats, steps: int, curve: Floats, highest_last_sigma: float) -> list[float]:
    first, last, half_wave, whole_wave = curve
    last = min(last, math.log(highest_last_sigma))
    first, last = np.clip([first, last], np.log(sigmas.min()), np.log(sigmas.max()))
    u = np.linspace(0, 1, steps)
    log_sigmas = first + (last - first) * u + half_wave * np.sin(np.pi * u) + whole_wave * np.sin(2 * np.pi * u)
    descending = np.exp(np.sort(log_sigmas)[::-1])
    return grids.on_chain(schedule, schedule.timestep(descending).round(2)).tolist()


def _climb(curve: Floats, score: Callable[[Floats], float]) -> Floats:
    """Move one number at a time: twice forwards if the first move helps, and else once backwards."""
    best = score(curve)
    for strides in (FIRST_STRIDES / 2**halvings for halvings in range(ROUNDS)):
        for move in np.diag(strides):
            if (trial := score(curve + move)) > best:
                best, curve = trial, curve + move
            else:
                move = -move
            if (trial := score(curve + move)) > best:
                best, curve = trial, curve + move
    return curve
