"""The forward process, x = a(t) x₀ + s(t) ε, written once for all four formulations.

A process is its noise-to-signal ratio σ(t) = s / a. States are always held at unit scale, a = 1 / √(1 + σ²):
that is the variance-preserving state itself, and the variance-exploding one times a.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

Floats = NDArray[np.floating]
Process = Literal["ddpm", "ncsn", "vp-sde", "ve-sde"]
Prediction = Literal["epsilon", "v_prediction", "sample"]

LEAST_ALPHA_BAR = 2**-24  # As in diffusers' Euler scheduler.


class Schedule(BaseModel):
    """Field names and defaults are those of diffusers' schedulers, plus `process` and what bounds σ."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    process: Process = "ddpm"
    prediction_type: Prediction = "epsilon"
    num_train_timesteps: int = Field(1000, ge=2)

    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"] = "linear"
    beta_start: float = 1e-4
    beta_end: float = 0.02
    trained_betas: tuple[float, ...] | None = None
    sigma_min: float = 0.01
    sigma_max: float = 50.0
    score_network: bool = False  # As Song et al. 2021 have it: that range of σ is for pictures from 0 to 1.

    variance_type: Literal["fixed_small", "fixed_small_log", "fixed_large", "learned", "learned_range"] = "fixed_small"
    clip_sample: bool = True
    clip_sample_range: float = 1.0
    timestep_spacing: Literal["leading", "trailing", "linspace"] = "leading"
    names_spacing: bool = True  # If its file does not, each of diffusers' schedulers has its own default.
    steps_offset: int = Field(0, ge=0)
    set_alpha_to_one: bool = True
    thresholding: Literal[False] = False
    rescale_betas_zero_snr: bool = False

    @property
    def last(self) -> int:
        """The noisiest timestep; the cleanest is 0."""
        return self.num_train_timesteps - 1

    @property
    def continuous(self) -> bool:
        return self.process in ("vp-sde", "ve-sde")

    @property
    def exploding(self) -> bool:
        return self.process in ("ncsn", "ve-sde")

    @property
    def learns_variance(self) -> bool:
        return self.variance_type.startswith("learned")

    @property
    def clip(self) -> float:
        """The bound on estimates of x₀, for the samplers that follow `clip_sample`."""
        return self.clip_sample_range if self.clip_sample else math.inf

    @cached_property
    def betas(self) -> Floats:
        betas = self._unscaled_betas()
        return _with_zero_terminal_snr(betas) if self.rescale_betas_zero_snr else betas

    def _unscaled_betas(self) -> Floats:
        count = self.num_train_timesteps
        if self.trained_betas is not None:
            return np.array(self.trained_betas)
        if self.beta_schedule == "linear":
            return np.linspace(self.beta_start, self.beta_end, count)
        if self.beta_schedule == "scaled_linear":
            return np.linspace(self.beta_start**0.5, self.beta_end**0.5, count) ** 2
        if self.beta_schedule == "sigmoid":
            return self.beta_start + (self.beta_end - self.beta_start) / (1 + np.exp(-np.linspace(-6, 6, count)))
        alpha_bar = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * math.pi / 2) ** 2
        return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)  # Nichol & Dhariwal 2021, eq. 17

    @cached_property
    def log_sigmas(self) -> Floats:
        """log σ at each whole timestep."""
        if self.exploding:
            low, high = ((2 if self.score_network else 1) * sigma for sigma in (self.sigma_min, self.sigma_max))
            return np.linspace(math.log(low), math.log(high), self.num_train_timesteps)
        # −log ᾱ: the integral of β(t) in continuous time, the log of ∏ (1 − β) in the chain.
        decay = np.cumsum(self.betas if self.continuous else -np.log1p(-self.betas))
        return np.log(np.expm1(decay)) / 2

    def sigma(self, timesteps: ArrayLike) -> Floats:
        whole = np.arange(self.num_train_timesteps)
        return np.exp(np.interp(np.asarray(timesteps, dtype=float), whole, self.log_sigmas))

    def timestep(self, sigmas: ArrayLike) -> Floats:
        """The inverse of `sigma`, held within the process."""
        return np.interp(np.log(sigmas), self.log_sigmas, np.arange(self.num_train_timesteps))

    def level(self, timesteps: ArrayLike) -> NoiseLevel:
        return NoiseLevel(self.sigma(timesteps))

    def readout(self, level: NoiseLevel) -> Floats:
        """Weights of (x, network output) in x₀, then in ε: shape (..., 4)."""
        a, s = level.a, level.s
        zero, one = np.zeros_like(a), np.ones_like(a)
        weights = {
            "epsilon": (1 / a, -s / a, zero, one),
            "v_prediction": (a, -s, s, a),
            "sample": (zero, one, 1 / s, -a / s),
        }
        return np.stack(weights[self.prediction_type], axis=-1)

    @model_validator(mode="after")
    def _check_betas(self) -> Self:
        if len(self.betas) != self.num_train_timesteps or not ((self.betas > 0) & (self.betas < 1)).all():
            raise ValueError("the betas must be num_train_timesteps numbers strictly between 0 and 1")
        return self


def _with_zero_terminal_snr(betas: Floats) -> Floats:
    """Shift and scale √ᾱ so that it ends at 0 (Lin et al. 2024, algorithm 1); or just above, for σ to be finite."""
    root = np.sqrt(np.cumprod(1 - betas))
    alpha_bar = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
    alpha_bar[-1] = min(LEAST_ALPHA_BAR, alpha_bar[-2] / 2)
    return 1 - alpha_bar / np.append(1, alpha_bar[:-1])


class Posterior(NamedTuple):
    """q(x_lower | x, x₀) = N(from_x0·x₀ + from_x·x, variance); `beta` is the forward step's variance."""

    from_x0: Floats
    from_x: Floats
    variance: Floats
    beta: Floats


@dataclass(frozen=True)
class NoiseLevel:
    """Noise levels as the two scales of x = a x₀ + s ε. σ = 0 is the clean picture."""

    sigma: Floats

    @property
    def a(self) -> Floats:
        return 1 / np.sqrt(1 + self.sigma**2)

    @property
    def s(self) -> Floats:
        return self.sigma * self.a

    def following(self, final: float = 0.0) -> NoiseLevel:
        """Where each step of a descent through these levels lands."""
        return NoiseLevel(np.append(self.sigma[1:], final))

    def posterior(self, lower: NoiseLevel) -> Posterior:
        """Ho et al. 2020, eq. 7, between any two levels."""
        beta, kept = 1 - (self.a / lower.a) ** 2, (lower.s / self.s) ** 2
        return Posterior(lower.a * beta / self.s**2, self.a / lower.a * kept, beta * kept, beta)
