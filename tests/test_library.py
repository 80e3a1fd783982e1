"""`denoised.load`, for notebooks and scripts."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import denoised
from denoised import library
from denoised.model.loading import load_pipeline
from denoised.pictures import png
from denoised.settings import Settings
from tests.pictures import file_of, linear_profile, quarters
from tests.test_docs import blocks

MASK = Image.fromarray(np.tile(np.arange(64) < 24, (64, 1)))


@pytest.fixture(scope="module")
def loaded(tiny, pets):
    return {"tiny": denoised.load(tiny), "pets": denoised.load(str(pets))}


def files(images):
    return [png.file_of(image) for image in images]


def noise_of(seed, model):
    return torch.randn(model.noise_shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "tiny", "n": 11, "seed": 2**32 - 3},
        {"model": "tiny", "seed": 1, "eta": 0.5, "steps": 7},
        {"model": "pets", "n": 5, "seed": 7, "sampler": "unipc", "steps": 6},
        {"model": "pets", "seed": 7, "label": "CAT", "guidance": 1},
    ],
)
def test_it_gives_the_services_very_files(loaded, client, fields):
    assert files(loaded[fields["model"]].generate(**fields)) == client.draw(**fields)


@pytest.mark.parametrize(("mask", "fields"), [(None, {}), (None, {"strength": 0}), (MASK, {"steps": 4, "n": 2})])
def test_and_its_very_edits(loaded, client, mask, fields):
    uploads = {"image": file_of(quarters())} | ({"mask": file_of(mask)} if mask else {})
    served = client.pictures(client.post("/v1/edit", files=uploads, data={"seed": 3} | fields).json())
    assert files(loaded["tiny"].edit(quarters(), mask, seed=3, **fields)) == served


@pytest.mark.parametrize("fields", [{"n": 0}, {"sed": 1}, {"sampler": "x"}, {"label": "owl"}, {"precision": "fp16"}])
def test_and_its_very_messages(loaded, client, fields):
    with pytest.raises(denoised.UserError) as refusal:
        loaded["pets"].generate(**fields)
    assert str(refusal.value) == client.post("/v1/generate", json={"model": "pets"} | fields).json()["detail"]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    "file",
    [
        file_of(quarters(16), "JPEG", exif=turned()),
        file_of(quarters(16), "TIFF", exif=turned()),
        file_of(quarters(16).convert("CMYK"), "JPEG", exif=turned()),
        file_of(quarters().quantize(4), transparency=1, icc_profile=linear_profile("RGB ")),
        file_of(quarters().convert("P"), "GIF"),
        file_of(np.full((9, 9), 0x4040, np.uint16)),
        file_of(np.full((9, 9), 0.25, np.float32), "TIFF"),
    ],
    ids=range(7),
)
def test_a_picture_is_the_same_however_it_is_given(loaded, file, tmp_path):
    (path := tmp_path / "picture").write_bytes(file)
    ways = [file, path, str(path), io.BytesIO(file), Image.open(io.BytesIO(file))]
    assert len({loaded["tiny"].edit(way, strength=0)[0].tobytes() for way in ways}) == 1


def test_a_pictures_record_is_saved_and_draws_it_again(loaded, tmp_path):
    _, second = loaded["pets"].generate(n=np.int64(2), steps=3)
    second.save(tmp_path / "saved.png")
    record = png.provenance((tmp_path / "saved.png").read_bytes())
    assert record == json.loads(second.info["denoised"])
    assert files(loaded["pets"].generate(**record["request"])) == files([second])


def test_with_no_seed_a_picture_depends_on_its_noise_alone(loaded):
    model = loaded["pets"]
    noise = torch.stack([noise_of(seed, model) for seed in (1, 2, 1)])
    first, second, third = (image.tobytes() for image in model.generate(noise=noise))
    assert first == third == model.generate(seed=1, label=0, sampler="unipc")[0].tobytes() != second
    # This sampler all but forgets its starting noise, so its further noise must differ too.
    first, second, third = (np.asarray(image, int) for image in model.generate(noise=noise, sampler="dpmpp-sde"))
    by_seed = [np.asarray(image, int) for image in model.generate(n=2, seed=0, label=0, sampler="dpmpp-sde")]
    assert (first == third).all() and abs(first - second).mean() > abs(by_seed[0] - by_seed[1]).mean() / 2


def test_the_examples_in_its_manual(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks("library.md", "python"):
        exec(block.replace("load()", f"load({str(tiny)!r})"), names := {})
        assert len({image.tobytes() for image in names["images"]}) == 8
    assert Image.open("denoising.gif").n_frames > 1


def test_the_callers_noise_takes_the_place_of_the_seeds(loaded):
    model, fields = loaded["tiny"], {"sampler": "ddim", "steps": 5}
    by_seed = [image.tobytes() for image in model.generate(seed=0, n=10, **fields)]
    noise = torch.stack([noise_of(seed, model) for seed in reversed(range(10))])
    drawn = model.generate(noise=noise.double().numpy(), **fields)
    assert [image.tobytes() for image in drawn] == by_seed[::-1] and "denoised" not in drawn[0].info
    assert model.generate(noise=noise_of(4, model), seed=4)[0].tobytes() == model.generate(seed=4)[0].tobytes()


def test_a_trajectory_has_an_estimate_for_each_step_and_ends_in_the_picture(loaded):
    fields = {"n": 9, "seed": 7, "steps": 4, "sampler": "ddpm"}
    steps = list(loaded["pets"].trajectory(**fields))
    assert [len(estimates) for estimates in steps] == [9] * 4
    assert len({estimates[8].tobytes() for estimates in steps}) == 4
    assert files(steps[-1]) == files(loaded["pets"].generate(**fields))
    first, last = loaded["tiny"].trajectory(quarters(8), MASK, seed=1, steps=2, resample=1)
    assert np.array_equal(np.asarray(first[0])[:, 3:], np.asarray(quarters(8))[:, 3:])
    assert files(last) == files(loaded["tiny"].edit(quarters(8), MASK, seed=1, steps=2, resample=1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.generate(noise=torch.zeros(2, 8, 8, 3)), r"must have \(n, 3, 8, 8\)"),
        (lambda model: model.generate(noise=torch.zeros(2, 3, 8, 8), n=3), "noise is for 2"),
        (lambda model: model.generate(noise=torch.full((3, 8, 8), torch.nan)), "NaN"),
        (lambda model: model.generate(noise=[0.5]), "not list"),
        (lambda model: model.edit("no-such.png"), "is not a file"),
        (lambda model: model.edit(np.zeros((8, 8, 3))), "not ndarray"),
        (lambda model: model.edit(MASK, strenght=0.3), "did you mean strength"),
        (lambda model: model.edit(None), "needs an image"),
        (lambda model: model.trajectory(mask=MASK), "needs an image"),
        (lambda model: model.trajectory(steps=0), "steps=0"),
    ],
    ids=range(10),
)
def test_what_only_a_caller_in_python_can_get_wrong(loaded, call, words):
    with pytest.raises(denoised.UserError, match=words):
        call(loaded["tiny"])


def test_nan_is_an_error_and_never_a_picture(tiny):
    broken = replace(load_pipeline(str(tiny), Settings()), denoiser=lambda x, *_: x * torch.nan)
    with pytest.raises(denoised.UserError, match=r"NaN or infinity for image 0 \(seed 5\)"):
        denoised.Model("broken", broken).generate(seed=5, steps=1)


def test_only_long_work_shows_a_progress_bar(loaded, capsys, monkeypatch):
    monkeypatch.setattr(library, "PROGRESS_AFTER_SECONDS", 3600)
    loaded["tiny"].generate(steps=2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(library, "PROGRESS_AFTER_SECONDS", 0)
    loaded["tiny"].generate(n=3, steps=2)
    assert "0/6" in capsys.readouterr().err


@pytest.mark.processes
def test_importing_the_package_imports_no_library():
    code = "import sys; before = set(sys.modules); import denoised; print(*set(sys.modules) - before)"
    imported = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert imported - sys.stdlib_module_names == {"denoised"}
