"""POST /v1/edit, and uploads as people really have them."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.pictures import file_of, linear_profile, pixels, quarters, raw_png

PICTURE = file_of(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8))
LEFT = np.tile(np.arange(8) < 3, (8, 1))


def edit(client, image=PICTURE, mask=None, **fields):
    files = {"image": image} | ({"mask": mask} if mask else {})
    return client.post("/v1/edit", files=files, data={"seed": 1} | fields, headers={"Prefer": "wait"})


def result(client, *files, **fields):
    response = edit(client, *files, **fields)
    assert response.status_code == 200, response.text
    return pixels(client.pictures(response.json())[0])


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(quarters().rotate(90), "JPEG", exif=exif, quality=95)


def bordered():
    wide = Image.new("RGB", (128, 64), "magenta")
    wide.paste(quarters().resize((96, 64), Image.Resampling.NEAREST), (16, 0))
    return file_of(wide)


SAME_PICTURE = {
    "EXIF rotation": turned,
    "palette": lambda: file_of(quarters().quantize(4)),
    "opaque alpha": lambda: file_of(quarters().convert("RGBA")),
    "CMYK": lambda: file_of(quarters().convert("CMYK"), "JPEG", quality=95),
    "WebP": lambda: file_of(quarters(), "WEBP", lossless=True),
    "TIFF": lambda: file_of(quarters(), "TIFF"),
    "large JPEG": lambda: file_of(quarters(4000), "JPEG", quality=95),
    "another shape": bordered,
}


@pytest.mark.parametrize("make", SAME_PICTURE.values(), ids=SAME_PICTURE)
def test_any_saving_of_a_picture_is_that_picture(client, make):
    corners = result(client, make(), strength=0)[::7, ::7]
    assert np.abs(corners - np.asarray(quarters(2))).max() <= 4


@pytest.mark.parametrize(
    ("file", "level"),
    [
        (file_of(Image.new("RGBA", (9, 9), (0, 0, 0, 0))), 255),
        (file_of(Image.new("LA", (9, 9), (0, 128))), 127),
        (file_of(Image.new("P", (9, 9)), transparency=0), 255),
        (file_of(np.full((9, 9), 0x4040, np.uint16)), 64),
        (file_of(np.full((9, 9), 9, np.uint16), transparency=9), 255),
        (file_of(np.full((9, 9), 0.25, np.float32), "TIFF"), 64),
        (raw_png(1, 1, 16, 2, b"\0" + b"\x12\x34" * 3, tRNS=b"\x12\x34" * 3), 255),
        (raw_png(1, 1, 4, 0, b"\0\x30", tRNS=b"\0\x03"), 255),
    ],
    ids=range(8),
)
def test_transparency_becomes_white_and_depth_is_rescaled(client, file, level):
    assert np.unique(result(client, file, strength=0)).tolist() == [level]


@pytest.mark.parametrize(
    ("picture", "space", "options", "level"),
    [
        (Image.new("L", (9, 9), 55), "GRAY", {}, 128),  # 55 / 255 of white's light is sRGB's middle grey.
        (Image.new("L", (9, 9), 1), "GRAY", {"kind": "TIFF"}, 13),
        (Image.new("LA", (9, 9), (55, 128)), "GRAY", {}, 191),
        (np.full((9, 9), 55 * 257, np.uint16), "GRAY", {}, 128),
        (Image.new("RGB", (9, 9), (55, 55, 55)), "RGB ", {}, 128),
        (Image.new("RGB", (9, 9), (55, 55, 55)).quantize(), "RGB ", {}, 128),
        (Image.new("RGB", (9, 9), (55, 55, 55)).quantize(), "RGB ", {"transparency": 0}, 255),
        (Image.new("RGB", (9, 9), (55, 55, 55)), "RGB ", {"transparency": (55, 55, 55)}, 255),
        (Image.new("L", (9, 9), 55), "RGB ", {}, 55),  # Left on it by a conversion to grey.
    ],
    ids=range(9),
)
def test_every_kind_of_picture_is_converted_by_its_profile(client, picture, space, options, level):
    file = file_of(picture, icc_profile=linear_profile(space), **options)
    assert np.abs(result(client, file, strength=0) - level).max() <= 1


def test_strength_sets_how_far_a_variation_goes(client):
    assert np.array_equal(result(client, strength=0), pixels(PICTURE))
    assert edit(client, strength=0.001).json()["progress"]["total"] == 1
    changes = [np.abs(result(client, strength=s) - pixels(PICTURE)).mean() for s in (0.001, 0.1, 0.6)]
    assert 0 < changes[0] < 4 < changes[1] < changes[2]


def test_the_default_strengths_are_those_on_the_card(client):
    defaults = client.get("/v1/models").json()["models"][0]["defaults"]
    whole, masked = (edit(client, PICTURE, mask, steps=2).json()["request"] for mask in (None, file_of(LEFT)))
    assert (whole["strength"], masked["strength"]) == (defaults["strength"], defaults["masked_strength"])


def test_an_edit_does_not_add_the_noise_that_made_its_picture(client):
    """At a low strength the change is nearly the added noise itself."""
    earlier = [torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(7)).permute(1, 2, 0).numpy()]
    picture = np.full((8, 8, 3), 128)
    for _ in range(3):
        edited = result(client, file_of(picture.astype(np.uint8)), seed=7, strength=0.02)
        change, picture = edited - picture, edited
        assert change.std() > 3
        assert all(abs(np.corrcoef(change.flat, noise.flat)[0, 1]) < 0.5 for noise in earlier)
        earlier.append(change)


@pytest.mark.parametrize("sampler", ["unipc", "ddpm"])
def test_inpainting_keeps_the_rest_exactly_and_reproduces(client, sampler):
    mask = file_of(LEFT.repeat(5, axis=0).repeat(5, axis=1))
    painted = result(client, PICTURE, mask, sampler=sampler, steps=10)
    assert np.array_equal((painted != pixels(PICTURE)).any(axis=2), LEFT)
    client.submit(n=5, sampler="ddpm")
    among_others = edit(client, PICTURE, mask, sampler=sampler, steps=10, n=3, seed=2**32 - 1).json()
    assert np.array_equal(pixels(client.pictures(among_others)[2]), painted)
    assert among_others["progress"]["total"] == 3 * 10 * among_others["request"]["resample"]


def test_repaint_says_what_a_mask_means(client):
    see_through = file_of(np.dstack([np.zeros((8, 8), np.uint8), LEFT.astype(np.uint8) * 255]))
    assert "'transparent', 'opaque'" in edit(client, PICTURE, see_through).json()["detail"]
    for mask, repaint, expected in [
        (see_through, "opaque", LEFT),
        (see_through, "transparent", ~LEFT),
        (file_of(LEFT), "black", ~LEFT),
    ]:
        changed = (result(client, PICTURE, mask, repaint=repaint, steps=2) != pixels(PICTURE)).any(axis=2)
        assert np.array_equal(changed, expected)


@pytest.mark.parametrize(
    ("image", "mask", "fields", "words"),
    [
        (b"not a picture", None, {}, "image is not a picture"),
        (PICTURE[:120], None, {}, "truncated"),
        (raw_png(10_000, 8_500, 8, 2), None, {}, "80 megapixels"),
        (raw_png(60_000, 60_000, 8, 2), None, {}, "80 megapixels"),
        (PICTURE, file_of(LEFT[:4]), {}, "8×4"),
        (PICTURE, file_of(LEFT & ~LEFT), {}, "no white part"),
        (PICTURE, None, {"repaint": "white"}, "needs a mask"),
        (PICTURE, None, {"strength": 2}, "from 0 to 1"),
    ],
    ids=range(8),
)
def test_a_bad_edit_is_refused_with_its_cause(client, image, mask, fields, words):
    response = edit(client, image, mask, **fields)
    assert (response.status_code, words in response.json()["detail"]) == (422, True), response.text


def test_a_missing_file_is_explained(client):
    assert "curl -F" in client.post("/v1/edit", json={"image": "photo.png"}).json()["detail"]


def test_an_idempotency_key_covers_the_files(client):
    def post(image):
        return client.post("/v1/edit", files={"image": image}, headers={"Idempotency-Key": "edit"})

    assert post(PICTURE).json()["id"] == post(PICTURE).json()["id"]
    assert post(file_of(quarters())).status_code == 422
