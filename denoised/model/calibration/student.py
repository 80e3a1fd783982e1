"""A fitted table as numbers that gradients can move: its mixes, and an adjustment to each step's condition."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from denoised.model.checkpoints import Checkpoint
from denoised.model.networks.denoiser import Adjustment
from denoised.model.sampling.fitted import fitted_table
from denoised.model.sampling.spectrum import BandMix, Spectrum
from denoised.model.sampling.table import Column, Table

MIX_RATE = 0.0015  # How far one step of Adam may move a gain.
FAINTEST_TERM = 0.1  # A difference between terms that is fainter than this counts as this strong.


class Student(nn.Module):
    """Its parameters are changes from the starting table. Those of the mixes are in units of their own rates."""

    def __init__(self, checkpoint: Checkpoint, start: Table, terms: Tensor) -> None:
        """`terms` (N, terms, C, H, W) are spectra of the noise and of each estimate, for some of its pictures."""
        super().__init__()
        self._checkpoint, self._start, unet = checkpoint, start, checkpoint.unet
        # At high noise a change is carried much further, so it must be smaller.
        signal = torch.tensor([*start.columns[:, Column.A], 1], device=unet.device)
        self._mix_rates = MIX_RATE * signal
        self._whitenings = [_whitening(mix.spectrum, terms[:, : len(mix.gains)]) for mix in start.mixes]
        self.columns = nn.Parameter(signal.new_zeros(len(start), unet.time_columns + unet.norm_columns))
        self.gains = nn.ParameterList(signal.new_zeros(mix.gains.shape) for mix in start.mixes)
        self.offsets = nn.ParameterList(signal.new_zeros(mix.offset.shape) for mix in start.mixes)

    def table(self) -> Table:
        start, columns = self._start, F.pad(self.columns, (0, self._checkpoint.unet.fixed_columns))
        if start.adjustments:
            columns = columns + torch.stack([adjustment.columns for adjustment in start.adjustments])
        mixes = [self._mix(step) for step in range(len(start.mixes))]
        return fitted_table(self._checkpoint, start.timesteps.tolist(), mixes, list(map(Adjustment, columns)))

    def _mix(self, step: int) -> BandMix:
        start, rate = self._start.mixes[step], self._mix_rates[step]
        change = (self._whitenings[step] * self.gains[step].T[:, None]).sum(dim=2).T
        gains, offset = (each.to(rate.device) for each in (start.gains, start.offset))
        return BandMix(start.spectrum, gains + rate * change, offset + rate * self.offsets[step])


def _whitening(spectrum: Spectrum, terms: Tensor) -> Tensor:
    """(bands, terms, terms). Successive estimates are so alike that Adam would barely move their differences."""
    products = spectrum.band_sums(torch.einsum("nichw,njchw->chwij", terms, terms)).cpu()
    counts = spectrum.band_sums(torch.ones_like(terms[0, 0])).cpu() * len(terms)
    variances, directions = torch.linalg.eigh(products / counts.clamp_min(1)[:, None, None])
    scales = (variances.clamp_min(0) + FAINTEST_TERM**2).rsqrt()
    return ((directions * scales[:, None]) @ directions.mT).to(terms.device)
