"""Sampler tables and the step function."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from denoised.model import checkpoints
from denoised.model.runtime.runner import ModelRunner
from denoised.model.sampling import fitted
from denoised.model.sampling.noise import Noise, draw_ahead
from denoised.model.sampling.planes import PlanePool
from denoised.model.sampling.row import Recipe, begin, states_of
from denoised.model.sampling.sampler_set import SamplerSet
from denoised.model.sampling.samplers import SAMPLERS, general_table
from denoised.model.sampling.saved_state import restore, save_states
from denoised.model.sampling.spectrum import BandMix, spectrum_of
from denoised.model.sampling.step import step
from denoised.model.sampling.table import Column, resampled
from tests.exact import SCHEDULES, Mixture

CPU = torch.device("cpu")
SOLVERS = ["ddpm", "ddim", "dpmpp", "euler", "euler-a", "dpmpp-sde", "unipc"]
CONVERGED = {"ddpm": 200, "ddim": 199, "dpmpp": 60, "dpmpp-sde": 60, "unipc": 40}
CONVERGED |= {"euler": 199, "euler-a": 600}
CONVERGED |= dict.fromkeys(["langevin", "sde", "pc"], 300)


def finish(network, rows):
    while not rows[0].done:
        rows = step(network, rows)
    return states_of(rows)


def draw(network, table, **recipe):
    return finish(network, begin(Recipe(table, **recipe), [0, 1], PlanePool((1, 64, 64), CPU)))


def assert_is(mixture, values, spread=0.12):
    for side, weight, mean, deviation in zip(
        (values < -0.1, values >= -0.1), mixture.weights, mixture.means, mixture.deviations, strict=True
    ):
        assert float(side.float().mean()) == pytest.approx(float(weight), abs=0.03)
        assert float(values[side].mean()) == pytest.approx(float(mean), abs=0.015)
        assert float(values[side].std()) == pytest.approx(float(deviation), rel=spread)


@pytest.mark.parametrize("sampler", CONVERGED)
@pytest.mark.parametrize("process", SCHEDULES)
def test_each_sampler_recovers_a_gaussian_mixture(process, sampler):
    schedule, mixture = SCHEDULES[process], Mixture()
    steps = schedule.num_train_timesteps if sampler == "ddpm" else CONVERGED[sampler]
    assert_is(mixture, draw(mixture.network(schedule), general_table(schedule, sampler, steps)))


@pytest.mark.parametrize("sampler", ["unipc", "dpmpp-sde"])
@pytest.mark.parametrize("process", SCHEDULES)
def test_the_default_samplers_recover_it_at_their_default_steps(process, sampler):
    schedule, mixture = SCHEDULES[process], Mixture()
    table = general_table(schedule, sampler, SAMPLERS[sampler].step_range(schedule).default)
    assert_is(mixture, draw(mixture.network(schedule), table))


@pytest.mark.lengthy
@given(
    st.sampled_from(list(SCHEDULES)),
    st.sampled_from(SOLVERS),
    st.integers(1, 1000),
    st.none() | st.floats(0, 1),
)
def test_any_count_takes_that_many_steps_down_to_the_picture(process, sampler, steps, strength):
    schedule = SCHEDULES[process]
    steps = min(steps, schedule.num_train_timesteps)
    table = general_table(schedule, sampler, steps, start=None if strength is None else strength * schedule.last)
    assert len(table) == steps
    assert (np.diff(table.timesteps) < 0).all() and table.timesteps[-1] >= 0
    assert np.isfinite(table.estimates).all() and np.isfinite(np.delete(table.columns, Column.CLIP, 1)).all()
    assert table.estimates[-1, 0] == pytest.approx(1) and table.columns[-1, Column.NOISE] == 0


@pytest.mark.parametrize("steps", [7, 333, 501, 1000])
@pytest.mark.parametrize("sampler", [name for name in SOLVERS if not name.startswith("euler")])
def test_awkward_counts_start_from_the_top(sampler, steps):
    assert general_table(SCHEDULES["ddpm"], sampler, steps).timesteps[0] == 999


def test_a_skipping_chain_uses_the_posterior_variance():
    small, large = (SCHEDULES["ddpm"].model_copy(update={"variance_type": v}) for v in ("fixed_small", "fixed_large"))
    assert np.array_equal(general_table(small, "ddpm", 10).columns, general_table(large, "ddpm", 10).columns)
    assert not np.array_equal(general_table(small, "ddpm", 1000).columns, general_table(large, "ddpm", 1000).columns)


@pytest.mark.parametrize("steps", [1, 2, 15])
@pytest.mark.parametrize("sampler", SOLVERS)
def test_an_imperfect_cosine_model_does_not_give_noise(sampler, steps):
    schedule = SCHEDULES["cosine"]
    exact = Mixture().network(schedule)
    values = draw(lambda x, *c: exact(x, *c) + 0.003 * torch.sin(1e3 * x), general_table(schedule, sampler, steps))
    assert values.abs().max() < 1.2


def test_fresh_noise_washes_out_errors_that_the_flow_keeps():
    """The network is exact at low noise, but above σ = 1 it believes in brighter pictures."""
    schedule, mixture = SCHEDULES["ddpm"], Mixture()
    exact, mistaken = mixture.network(schedule), Mixture(means=(-0.1, 0.9)).network(schedule)

    def network(x, timesteps, conditions):
        return (mistaken if schedule.sigma(timesteps[0]) > 1 else exact)(x, timesteps, conditions)

    def miss(sampler):
        table = general_table(schedule, sampler, 40)
        return abs(draw(network, table).mean() - draw(exact, table).mean())

    assert miss("dpmpp-sde") < 0.7 * miss("dpmpp")


@pytest.mark.parametrize("sampler", SOLVERS)
def test_resampling_keeps_the_distribution_and_the_known_part(sampler):
    schedule, mixture = SCHEDULES["ddpm"], Mixture()
    source, repaint = torch.rand(1, 64, 64) - 0.5, torch.rand(1, 64, 64) < 0.8
    table = resampled(schedule, general_table(schedule, sampler, 60, start=999), 3)
    values = draw(mixture.network(schedule), table, source=source, repaint=repaint)[:, 0]
    assert torch.allclose(values[:, ~repaint[0]], source[~repaint], atol=1e-6)
    assert_is(mixture, values[:, repaint[0]], spread=0.35)


def test_guided_ddim_keeps_a_clipped_picture_clean(pets):
    """A network that aims past black, as guidance makes it, gets black along the very path of black."""
    model = checkpoints.load(str(pets))
    table = SamplerSet(model).table("ddim", 50, guided=True)
    level = model.schedule.level(table.timesteps)
    rows = begin(Recipe(table), [0], PlanePool(model.shape, CPU))
    noise = (states_of(rows) + level.a[0]) / level.s[0]
    for a, s in zip(level.a[:25], level.s, strict=False):
        rows = step(lambda x, *_, a=a, s=s: (a * x + 3) / s, rows)
    assert torch.allclose(states_of(rows), level.s[25] * noise - level.a[25], atol=1e-4)


@pytest.fixture(scope="module")
def menu(pets):
    """A network, and recipes of every kind for it."""
    model = checkpoints.load(str(pets))
    table, spectrum = SamplerSet(model).table, spectrum_of(model.shape, CPU)
    torch.manual_seed(0)
    mixes = [
        BandMix(spectrum, torch.rand(terms, spectrum.bands) / terms, torch.rand(1, 3, 3)) for terms in (1, 2, 3, 4)
    ]
    edit = {"source": torch.rand(model.shape), "repaint": torch.rand(model.shape) < 0.5}
    recipes = [Recipe(table(sampler, 5), range(3)) for sampler in SOLVERS]
    recipes += [
        Recipe(table("ddim", 4, 1.0), range(3), 3.0, 3),
        Recipe(table("unipc", 3, 0.0, 0.8, 2), range(3), 2.0, 3, **edit),
    ]
    recipes.append(Recipe(fitted.fitted_table(model, [800, 400, 100], mixes)))
    return ModelRunner(model, CPU), recipes


@pytest.mark.lengthy
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2**32 - 1), st.integers(0, 3)), min_size=1, max_size=11))
def test_a_rows_bits_depend_on_neither_its_neighbours_nor_a_resume(menu, orders):
    network, recipes = menu
    pool = PlanePool((1, 8, 12), CPU)
    starts = [begin(recipes[kind], [seed], pool)[0] for kind, seed, _ in orders]
    rows, turn = list(starts), 0
    while not all(row.done for row in rows):
        present = [i for i, row in enumerate(rows) if orders[i][2] <= turn and not row.done]
        for i, row in zip(present, step(network, [rows[i] for i in present]) if present else [], strict=True):
            rows[i] = row if row.done else restore(save_states([row], "same")[0], starts[i], "same")
        turn += 1
    for start, row in zip(starts[:3], rows, strict=False):
        assert torch.equal(finish(network, [start]), states_of([row]))


@given(st.sampled_from([(1, 1, 3), (1, 5, 7), (3, 8, 8), (3, 96, 96)]), st.lists(st.integers(0, 9), max_size=12))
def test_noise_is_the_generators_own_draws_however_it_is_asked_for(shape, numbers):
    generator, noise = torch.Generator().manual_seed(5), Noise(5, shape, 10)
    expected = [torch.randn(shape, generator=generator).numpy() for _ in range(10)]
    for number in numbers:
        assert (noise.take(number) == expected[number]).all()
        noise.top_up() if number % 2 else draw_ahead([noise])


def test_a_pool_holds_no_more_after_many_images_than_after_a_few(menu):
    network, recipes = menu
    pool, sizes = PlanePool((1, 8, 12), CPU), []
    for seed in range(5):
        finish(network, begin(recipes[-1], [seed], pool))
        sizes.append(len(pool.tensor))
    assert sizes == sizes[:1] * 5 and sorted(pool.free) == list(range(sizes[0]))


def test_a_state_that_is_damaged_or_from_other_arithmetic_starts_again(menu):
    network, recipes = menu
    [start] = begin(recipes[0], [1], PlanePool((1, 8, 12), CPU))
    [state] = save_states(step(network, [start]), "one")
    assert [restore(given, start, "one").step for given in (state, b"not a state")] == [1, 0]
    assert restore(state, start, "another") is start


@pytest.mark.parametrize(("steps", "first"), [(1, 673), (7, 852), (333, 996), (501, 999)])
def test_euler_leaves_the_checkpoints_spacing_only_where_that_skips_too_much(steps, first):
    assert general_table(SCHEDULES["ddpm"], "euler", steps).timesteps[0] == first
