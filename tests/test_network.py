"""The tuned path, and when it has to fall back. `check_real_model` runs it on the real checkpoint."""

import pytest
import torch

from denoised.errors import UserError
from denoised.model import checkpoints
from denoised.model.networks import fusion, int8
from denoised.model.networks.denoiser import plain
from denoised.model.runtime import cuda_graphs, runner
from denoised.model.runtime.runner import ModelRunner
from denoised.model.runtime.tiles import Tiles, keeps_rows_apart
from denoised.model.sampling import spectrum
from tests.simulated_cuda import Machine, simulate

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def test_a_fast_path_that_disagrees_with_fp32_is_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setattr(fusion.SubpixelUpsample, "forward", lambda _, x, __: x.repeat(1, 1, 2, 2))
    fallen = ModelRunner(checkpoints.load(str(tiny)), CPU)
    assert (fallen.form, fallen.precision) == ("plain", "fp32") and "off fp32" in caplog.text
    assert len(fallen.rejected) == 1 and "off fp32" in fallen.rejected[0] and fallen.distance < 1e-5


def test_without_a_compiler_it_serves_uncompiled(tiny, monkeypatch, caplog):
    monkeypatch.setattr(runner, "COMPILE_FROM_FLOP", 0)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert ModelRunner(checkpoints.load(str(tiny)), CPU).form == "fused" and "install g++" in caplog.text


def by_position(x):
    """Rows from the third on are one step of rounding higher."""
    return torch.cat([x[:2], x[2:].nextafter(x[2:] + 1)])


def by_neighbours(x):
    """As with a scale that is shared by the whole tile."""
    scale = x.abs().max()
    return x / scale * scale


@pytest.mark.parametrize(("rounding", "tile"), [(by_position, 2), (by_neighbours, 1)])
def test_tiles_shrink_until_a_row_has_the_same_bits_anywhere(rounding, tile, tiny, monkeypatch):
    exact = fusion.Tuned.forward
    monkeypatch.setattr(fusion.Tuned, "forward", lambda tuned, x, condition: exact(tuned, rounding(x), condition))
    served = ModelRunner(checkpoints.load(str(tiny)), CPU, "fp32")
    assert (served.form, served.batch) == ("fused", tile) and "tiles of 8" in served.rejected[0]
    x = torch.randn(9, 3, 8, 8)
    assert torch.equal(served(x, [5] * 9, [0] * 9), torch.cat([served(row, [5], [0]) for row in x.split(1)]))


def test_the_cosine_transform_takes_one_row_at_a_time_if_it_rounds_by_position(monkeypatch):
    padded, x = spectrum.first_rows, torch.randn(5, 3, 8, 8)
    monkeypatch.setattr(spectrum, "first_rows", lambda size, tile: by_position(padded(size, tile)))
    transform = spectrum.Spectrum((3, 8, 8), CPU)
    assert torch.equal(transform.of(x), torch.cat([transform.of(row) for row in x.split(1)]))


def test_the_signature_tells_one_arithmetic_from_another(tiny):
    exact, again, rounded = (ModelRunner(checkpoints.load(str(tiny)), CPU, name) for name in ("fp32", "fp32", "bf16"))
    assert exact.signature == again.signature != rounded.signature
    assert exact.distance < 1e-5 and 1e-3 < rounded.distance < 0.05
    assert exact.rejected == []


def test_the_tile_never_depends_on_free_memory(tiny):
    with simulate() as simulator:
        roomy = ModelRunner(checkpoints.load(str(tiny)), GPU)
    with simulate(Machine(memory=simulator.cards[0].peak)):
        assert ModelRunner(checkpoints.load(str(tiny)), GPU).batch == roomy.batch == 32
    # Half the tile would fit in this.
    with simulate(Machine(memory=simulator.cards[0].peak * 3 // 4)), pytest.raises(UserError, match="too little free"):
        ModelRunner(checkpoints.load(str(tiny)), GPU)


def test_an_error_in_a_capture_comes_out_as_it_is():
    def network(x, condition):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return x

    with simulate(), pytest.raises(torch.OutOfMemoryError):
        cuda_graphs.graphs(network, 2, *torch.ones(2, 4, 1, device=GPU))


@pytest.mark.parametrize(("card", "precision"), [("8.6", "bf16"), ("7.5", "fp16"), ("6.1", "fp32")])
def test_graphs_on_each_generation_of_card_agree_with_the_cpu(card, precision, pets):
    x, conditions = torch.randn(7, 1, 8, 12), (range(0, 700, 100), [i % 4 for i in range(7)])
    expected = plain(checkpoints.load(str(pets)).unet)(x, *conditions)
    with simulate(Machine(cards=(card,), kernels=("sm_60", "sm_75", "sm_80"))):
        served = ModelRunner(checkpoints.load(str(pets)), GPU)
        output = served(x.to(GPU), *conditions).cpu()
    assert (served.form, served.precision) == ("fused", precision)
    assert (output - expected).norm() / expected.norm() < runner.TOLERANCE[precision]


@pytest.mark.lengthy
@pytest.mark.parametrize("model", ["pets", "text"])
@pytest.mark.parametrize(("error", "form"), [(None, "compiled"), ("ptxas is missing", "fused")])
def test_a_gpu_takes_the_compiled_form_unless_compiling_fails(request, monkeypatch, model, error, form):
    folder = str(request.getfixturevalue(model))
    monkeypatch.setattr(runner, "COMPILE_FROM_FLOP", 0)
    monkeypatch.setattr(runner.compiler, "can_compile_in_process", lambda device: True)
    with simulate(Machine(compile_error=error)):
        served = ModelRunner(checkpoints.load(folder), GPU)
    assert (served.form, served.precision) == (form, "bf16") and served.distance < runner.TOLERANCE["bf16"]
    assert any("ptxas is missing" in reason for reason in served.rejected) == bool(error)


def test_int8_that_cannot_be_had_falls_back_and_says_why(tiny):
    with simulate():
        served = ModelRunner(checkpoints.load(str(tiny)), GPU, "int8")
    assert (served.form, served.precision) == ("fused", "bf16") and "int8: it needs a CPU" in served.rejected[0]


@pytest.mark.lengthy
@pytest.mark.skipif(not int8.is_supported(), reason="needs VNNI or AMX")
@torch.no_grad()
def test_int8_is_close_to_fp32_and_keeps_rows_apart_and_nan_as_it_is(pets):
    unet = checkpoints.load(str(pets)).unet
    x = torch.randn(4, 1, 8, 12, generator=torch.Generator().manual_seed(0))
    condition, network = (
        unet.condition(torch.tensor([0.0, 300, 600, 999]), torch.arange(4)),
        int8.quantised(unet, x.dtype),
    )
    assert 1e-3 < runner.relative_distance(network(x, condition), unet(x, condition)) < 0.03
    assert keeps_rows_apart(network, x, condition)
    block = network.network.mid_block.resnets[0]
    features = torch.full((1, block.conv1.levels.shape[1], 2, 2), torch.nan)
    assert block.conv1(block.norm1(features)).isnan().all()


@pytest.mark.parametrize(("rows", "tiles"), [(3, [1, 1, 1]), (4, [32]), (41, [32, 32]), (129, [128, 1])])
def test_few_rows_are_padded_to_the_next_tile_and_no_further(rows, tiles):
    used = []
    programs = dict.fromkeys((1, 32, 128), lambda x, _: used.append(len(x)) or x)
    Tiles(programs)(torch.zeros(rows), torch.zeros(rows))
    assert used == tiles


@pytest.mark.parametrize("lanes", [1, 2, 5])
@pytest.mark.parametrize("sizes", [(1, 4), (8,), (1, 4, 16)])
def test_tiles_cover_any_number_of_rows_in_order(sizes, lanes):
    tiles = Tiles({size: lambda x, condition, size=size: x.view(size, 1) + condition for size in sizes}, lanes)
    for rows in range(1, 50):
        x = torch.arange(rows)[:, None]
        assert torch.equal(tiles(x, 2 * x), 3 * x)
