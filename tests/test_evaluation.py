"""Likelihoods on data whose true likelihood is known, and distances between known distributions."""

import math

import numpy as np
import pytest
import torch

from denoised.data.dataset import Dataset
from denoised.evaluation.distances import frechet_distance, kernel_distance
from denoised.evaluation.likelihood import flow_likelihood, variational_bound
from denoised.evaluation.nearest import beside_nearest
from tests.exact import SCHEDULES, Mixture


def sample(mixture):
    """8-bit pictures, and the bits that each value truly takes."""
    torch.manual_seed(0)
    distribution = mixture.distribution()
    x0 = ((distribution.sample((64, 1, 16, 16)).clamp(-1, 1) + 1) * 127.5).round() / 127.5 - 1
    return x0.float(), float(-(distribution.cdf(x0 + 1 / 255) - distribution.cdf(x0 - 1 / 255)).log2().mean())


@pytest.mark.parametrize("process", ["ddpm", "cosine", "ncsn"])
def test_the_bound_of_a_perfect_model_is_just_above_the_truth(process):
    schedule = SCHEDULES[process].model_copy(update={"variance_type": "fixed_large"})
    x0, truth = sample(Mixture())
    terms = variational_bound(Mixture().network(schedule), schedule, x0, [0] * len(x0), 256, seed=0)
    assert truth - 0.05 < float(sum(terms.values()).mean()) < truth + 0.15
    assert 0 <= terms["prior"].mean() < 1e-3
    wrong = variational_bound(Mixture(means=(-0.3, 0.3)).network(schedule), schedule, x0, [0] * len(x0), 256, seed=0)
    assert sum(wrong.values()).mean() > truth + 0.5


def test_the_bound_with_the_small_variance_is_exact_for_a_single_picture():
    """The posterior is then the true reverse step, and only the decoder costs anything."""
    schedule, grey = SCHEDULES["ddpm"], 1 / 255
    point, x0 = Mixture((1.0,), (grey,), (0.0,)), torch.full((4, 1, 16, 16), grey)
    terms = variational_bound(point.network(schedule), schedule, x0, [0] * len(x0), 256, seed=0)
    beta = schedule.betas
    variance = beta[1] * beta[0] / (1 - (1 - beta[0]) * (1 - beta[1]))
    own_bin = math.erf(1 / 255 / math.sqrt(2 * variance))
    assert terms["steps"].abs().max() < 1e-4
    assert float(terms["reconstruction"].mean()) == pytest.approx(-math.log2(own_bin) + 1 / 256, abs=1e-4)


@pytest.mark.parametrize("process", ["vp-sde", "ve-sde"])
def test_the_flow_likelihood_of_a_perfect_model_is_the_truth(process):
    (x0, truth), schedule = sample(Mixture()), SCHEDULES[process]
    bits = flow_likelihood(Mixture().network(schedule), schedule, x0, [0] * len(x0), 256, seed=0)["flow"]
    assert float(bits.mean()) == pytest.approx(truth, abs=0.02)


@pytest.mark.lengthy
def test_distances():
    torch.manual_seed(0)
    pairs = torch.randn(30, 2, 200, 8).double()
    alike = [kernel_distance(*pair) for pair in pairs]
    values = torch.tensor([estimate.value for estimate in alike])
    assert values.mean().abs() < 3 * values.std() / math.sqrt(len(values))
    shifted = torch.tensor([kernel_distance(first, second + 0.5) for first, second in pairs])
    assert shifted[:, 0].min() > 10 * values.std()
    assert float(shifted[:, 1].mean()) == pytest.approx(float(shifted[:, 0].std()), rel=0.35)
    first, second = torch.randn(2, 50_000, 4).double()
    assert frechet_distance(first, 3 * second + 1) == pytest.approx(4 * (1 + (3 - 1) ** 2), rel=0.02)


def test_a_copy_comes_first_beside_its_original():
    pixels = np.random.default_rng(0).integers(0, 256, (50, 8, 8, 1), dtype=np.uint8)
    dataset, samples = Dataset(pixels, np.zeros(50), (), None, ""), torch.rand(5, 1, 8, 8)
    samples[3] = original = torch.from_numpy(dataset.images(np.array([17])))[0]
    rows = beside_nearest(samples, dataset)
    assert torch.equal(rows[0, 0], original) and torch.equal(rows[0, 1], original)
