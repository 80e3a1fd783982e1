"""Each sampler's mathematics: pure functions from a schedule and timesteps to a table."""

import math

import numpy as np

from denoised.model.diffusion.schedule import Floats, NoiseLevel, Schedule
from denoised.model.sampling.table import Table, tabulate

LANGEVIN_RATE = 0.1  # The step size, as a share of σ².
CORRECTOR_RATE = 2 * 0.16**2  # Song et al. 2021's signal-to-noise ratio of 0.16, given ‖ε‖ ≈ ‖z‖.


def ddpm(schedule: Schedule, timesteps: Floats) -> Table:
    """Ancestral sampling from the posterior q(x_next | x, x₀) (Ho et al. 2020, eq. 7)."""
    now = schedule.level(timesteps)
    then = now.following()
    from_x0, from_x, posterior, beta = now.posterior(then)
    noisy = then.sigma > 0
    # β in place of the posterior variance ruins a chain that skips steps (Song et al. 2020, table 1).
    unbroken = timesteps - np.append(timesteps[1:], -1) == 1

    noise, slope, root = np.sqrt(posterior), np.zeros_like(beta), np.zeros_like(beta)
    if schedule.variance_type == "fixed_large" and unbroken.all():
        noise = np.sqrt(beta) * noisy
    elif schedule.variance_type == "learned" and unbroken.all():
        noise, root = 1.0 * noisy, 1.0 * noisy
    elif schedule.variance_type == "learned_range":  # Nichol & Dhariwal 2021, eq. 15
        noise = (beta * posterior) ** 0.25
        slope = np.log(beta / np.where(noisy, posterior, beta)) / 4
    return tabulate(
        schedule,
        timesteps,
        estimates=from_x0,
        clip=schedule.clip,
        keep=from_x,
        noise=noise,
        learned_slope=slope,
        learned_root=root,
    )


def ddim(schedule: Schedule, timesteps: Floats, eta: float = 0.0, then: NoiseLevel | None = None) -> Table:
    """Song et al. 2020, eq. 12, mixing the clipped x₀ with the unclipped ε as diffusers does."""
    now = schedule.level(timesteps)
    then = then or now.following()
    variance = eta**2 * now.posterior(then).variance
    return tabulate(
        schedule,
        timesteps,
        estimates=then.a,
        clip=schedule.clip,
        epsilon=np.sqrt(then.s**2 - variance),
        noise=np.sqrt(variance),
    )


def euler(schedule: Schedule, timesteps: Floats, eta: float = 0.0) -> Table:
    """Euler's method in σ (Karras et al. 2022, algorithm 1). `eta` = 1 is its ancestral form."""
    return _exponential_step(schedule, timesteps, _first_order_weights(schedule, timesteps, eta)[:, None], eta)


def dpmpp(schedule: Schedule, timesteps: Floats, eta: float = 0.0) -> Table:
    """DPM-Solver++ 2M (Lu et al. 2022): x₀ is extrapolated linearly in log σ. `eta` = 1 solves the reverse SDE."""
    sigmas = schedule.sigma(timesteps)
    weights = np.zeros((len(sigmas), 2))
    weights[:, 0] = _first_order_weights(schedule, timesteps, eta)
    strides = -np.diff(np.log(sigmas))
    lean = weights[1:-1, 0] * strides[1:] / strides[:-1] / 2
    weights[1:-1] += np.outer(lean, [1, -1])
    return _exponential_step(schedule, timesteps, weights, eta)


def unipc(schedule: Schedule, timesteps: Floats, order: int = 2) -> Table:
    """UniPC (Zhao et al. 2023): each evaluation also corrects the step that led to it, at no cost."""
    sigmas, steps = schedule.sigma(timesteps), len(timesteps)
    weights = np.zeros((steps, order + 1))
    weights[-1, 0] = 1
    for k in range(steps - 1):
        used = min(order, k + 1, steps - k)  # The order rises as history allows, and falls for the last steps.
        predictor = _integrate(sigmas[k::-1][:used], sigmas[k], sigmas[k + 1])
        weights[k, :used] += predictor
        if k + 2 < steps:
            corrector = _integrate(sigmas[k + 1 :: -1][: used + 1], sigmas[k], sigmas[k + 1])
            weights[k + 1, : used + 1] += (corrector - np.append(0, predictor)) * sigmas[k + 2] / sigmas[k + 1]
    return _exponential_step(schedule, timesteps, weights)


def langevin(schedule: Schedule, timesteps: Floats) -> Table:
    """Annealed Langevin dynamics (Song & Ermon 2019, algorithm 1), then one denoising step."""
    now = schedule.level(timesteps)
    # On a short descent the steps must be long enough for the noise to keep up with the falling level.
    fall = math.log(now.sigma[0] / now.sigma[-1]) / len(timesteps)
    return _diffuse(schedule, timesteps, *_langevin_step(now, now.following(), min(LANGEVIN_RATE + 4 * fall, 1)))


def sde(schedule: Schedule, timesteps: Floats) -> Table:
    """Euler–Maruyama on the reverse-time SDE (Song et al. 2021, eq. 6), then one denoising step."""
    now = schedule.level(timesteps)
    return _diffuse(schedule, timesteps, *_euler_maruyama_step(schedule, now, now.following()))


def pc(schedule: Schedule, timesteps: Floats) -> Table:
    """Predictor–corrector (Song et al. 2021, algorithm 1): a Langevin step wherever a level repeats."""
    now = schedule.level(timesteps)
    then = now.following()
    corrector, predictor = (
        _langevin_step(now, then, CORRECTOR_RATE),
        _euler_maruyama_step(schedule, now, then),
    )
    return _diffuse(schedule, timesteps, *np.where(then.sigma == now.sigma, corrector, predictor))


def _first_order_weights(schedule: Schedule, timesteps: Floats, eta: float) -> Floats:
    now = schedule.level(timesteps)
    return 1 - (now.following().sigma / now.sigma) ** (1 + eta)


def _exponential_step(schedule: Schedule, timesteps: Floats, weights: Floats, eta: float = 0.0) -> Table:
    """y ← (σ'/σ)^(1+η) y + Σ weights·x₀ on y = x / a, with fresh noise in place of what η takes out."""
    now = schedule.level(timesteps)
    then = now.following()
    kept = (then.sigma / now.sigma) ** eta
    keep, noise = kept * then.s / now.s, then.s * np.sqrt(1 - kept**2)
    return tabulate(schedule, timesteps, estimates=weights * then.a[:, None], keep=keep, noise=noise)


def _integrate(nodes: Floats, sigma_from: float, sigma_to: float) -> Floats:
    """Weights of x₀ at `nodes` in a flow step, exact where x₀ is a polynomial in log σ."""
    offsets, stride = np.log(sigma_from / nodes), math.log(sigma_from / sigma_to)
    points, point_weights = np.polynomial.legendre.leggauss(16)
    u = (points + 1) * stride / 2
    moments = np.vander(u, len(nodes), increasing=True).T @ (np.exp(u - stride) * point_weights * stride / 2)
    return np.linalg.solve(np.vander(offsets, increasing=True).T, moments)


def _langevin_step(now: NoiseLevel, then: NoiseLevel, rate: float) -> tuple[Floats, Floats, Floats]:
    """y ← y − rate σ ε + √(2 rate) σ z, as weights of (x, ε, z).

    The factor 1 − rate / 2 removes the excess variance of a finite step, which would be left as grain.
    """
    scale = then.a * now.sigma
    return then.a / now.a, -rate * scale, math.sqrt(2 * rate * (1 - rate / 2)) * scale


def _euler_maruyama_step(schedule: Schedule, now: NoiseLevel, then: NoiseLevel) -> tuple[Floats, Floats, Floats]:
    """x ← x − (f − g² score) dt + g √dt z, as weights of (x, ε, z); `spread` is g² dt."""
    if schedule.exploding:
        spread = now.sigma**2 - then.sigma**2
        return then.a / now.a, -then.a * spread / now.sigma, then.a * np.sqrt(spread)
    spread = 2 * np.log(then.a / now.a)
    return 1 + spread / 2, -spread / now.s, np.sqrt(spread)


def _diffuse(schedule: Schedule, timesteps: Floats, keep: Floats, epsilon: Floats, noise: Floats) -> Table:
    """Take these steps, except that the last one returns x₀."""
    moves = np.arange(len(timesteps)) < len(timesteps) - 1
    return tabulate(schedule, timesteps, ~moves, keep=keep * moves, epsilon=epsilon * moves, noise=noise * moves)
