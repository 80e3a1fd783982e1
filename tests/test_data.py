"""Training data as people really have it."""

import gzip
import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image

from denoised.data import dataset as datasets
from denoised.errors import UserError
from tests.pictures import file_of, raw_png

GREY = np.random.default_rng(0).integers(0, 256, (6, 8, 12), dtype=np.uint8)
LABELS = np.array([7, 7, 10, 10, 2, 2], dtype=np.uint8)


def read(path, split="train", classes=True):
    with datasets.opened(path, split, classes) as source:
        return datasets.prepare(source, datasets.natural_size(source, 64), source.channels)


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def plain(colour, size=(16, 16), mode="RGB", kind="PNG"):
    return file_of(Image.new("RGB", size, colour).convert(mode), kind)


def test_a_messy_folder_is_the_clean_one(tmp_path):
    clean = {"café/a.png": plain("black"), "café/b.png": plain("white"), "tea/c.png": plain("red")}
    decomposed = unicodedata.normalize("NFD", "café")
    messy = {
        f"photos/{decomposed}/a.JPG": plain("black", (16, 40), "L", "JPEG"),
        f"photos/{decomposed}/deeper/é.png": file_of(np.full((16, 16), 65535, np.uint16)),
        "photos/tea/c.webp.png": plain("red", (99, 16), "P"),
        **dict.fromkeys([".DS_Store", "photos/tea/._c.png", "photos/Thumbs.db", "photos/metadata.txt"], b"junk"),
        **dict.fromkeys(
            ["__MACOSX/tea/c.png", "photos/.ipynb_checkpoints/c.png", "run/training/plan.json", "run/loss.png"], b"junk"
        ),
    }
    tidy, untidy = read(fill(tmp_path / "clean", clean)), read(fill(tmp_path / "messy", messy))
    assert (untidy.classes, untidy.digest) == (("café", "tea"), tidy.digest)


def test_splits_are_not_classes(tmp_path):
    fill(
        tmp_path / "unpacked",
        {"train/a/1.png": plain("red"), "train/b/1.png": plain("red"), "Test/a/1.png": plain("blue")},
    )
    assert (read(tmp_path).classes, len(read(tmp_path)), len(read(tmp_path, "test"))) == (("a", "b"), 2, 1)


@pytest.mark.parametrize(
    "layout", ["{split}ing_set/{label}", "seg_{split}/{label}", "{split}2017/{label}", "{label}/{split}"]
)
def test_held_out_pictures_stay_out_however_splits_are_laid_out(tmp_path, layout):
    for split, colour in [("train", "black"), ("test", "white")]:
        fill(tmp_path, {layout.format(split=split, label=label) + "/1.png": plain(colour) for label in "ab"})
    for split, value in [("train", 0), ("test", 255)]:
        dataset = read(tmp_path, split)
        assert (dataset.classes, len(dataset), np.unique(dataset.pixels).tolist()) == (("a", "b"), 2, [value])


def test_a_class_may_have_the_word_for_a_split_in_its_name(tmp_path):
    classes = ("bullet train", "oval", "test_tube", "valley")
    assert read(fill(tmp_path, {f"{name}/1.png": plain("red") for name in classes})).classes == classes


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"ok.png": plain("red"), "cut.png": file_of(GREY[0])[:90]}, "cut.png is truncated"),
        (
            {"a/1.png": plain("red"), "b/1.png": plain("red"), "loose.png": plain("red")},
            "loose.png is in no class",
        ),
        ({"test/1.png": plain("red"), "val/1.png": plain("red")}, "split"),
        (dict.fromkeys(["trainA/1.png", "testA/1.png", "trainB/1.png", "testB/1.png"], plain("red")), "several sets"),
        ({"12.png": raw_png(1, 1, 16, 2, b"\0" + b"\x0f\xff" * 3)}, "16-bit colour"),
        ({"x_train.npy": b""}, "give the file itself"),
        ({"metadata.txt": b"text"}, "holds no pictures"),
        ({"phone.HEIC": b"...."}, "phone.HEIC is not a picture"),
        (
            {"8.png": plain("red"), "12.tif": file_of(np.full((8, 8), 4000, np.uint16), "TIFF")},
            "scale is unknown",
        ),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, words):
    with pytest.raises(UserError, match=words):
        read(fill(tmp_path, files))


def test_twelve_bits_share_one_range_at_full_depth(tmp_path):
    values = np.arange(100, 100 + 2 * 64 * 16, 16, dtype=np.uint16).reshape(2, 8, 8)
    dataset = read(fill(tmp_path, {f"{i}.tif": file_of(picture, "TIFF") for i, picture in enumerate(values)}))
    assert dataset.value_range == (100, 2132)
    assert np.abs(dataset.pixels[..., 0] / 65535 * 2032 + 100 - values).max() < 0.05


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_every_kind_of_array_is_the_same_data(tmp_path):
    np.save(tmp_path / "planes.npy", GREY[:, None].astype(np.int64))
    np.savez_compressed(tmp_path / "keras.npz", x_train=GREY, y_train=LABELS, x_test=GREY[:2], y_test=LABELS[:2])
    files = {"train-images-idx3-ubyte.gz": gzip.compress(idx(GREY)), "train-labels-idx1-ubyte": idx(LABELS)}
    fill(tmp_path / "idx", files | {"t10k-images.idx3-ubyte": idx(GREY[:2])})
    for name in ("planes.npy", "keras.npz", "idx"):
        dataset = read(tmp_path / name)
        assert np.array_equal(dataset.pixels[..., 0], GREY)
        if name != "planes.npy":
            assert (dataset.classes, dataset.labels.tolist()) == (("2", "7", "10"), [1, 1, 2, 2, 0, 0])
            assert len(read(tmp_path / name, "test")) == 2


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros((5, 784)), "of shape"),
        (np.full((2, 8, 8), np.nan), "NaN"),
        (np.array([{}]), "not a whole"),
        (np.ones((2, 8, 8)), "nothing to learn"),
    ],
)
def test_a_bad_array_is_refused(tmp_path, array, words):
    np.save(tmp_path / "data.npy", array)
    with pytest.raises(UserError, match=words):
        read(tmp_path / "data.npy")


def test_labels_in_an_archive_are_found_and_checked(tmp_path):
    path, one_hot = tmp_path / "data.npz", np.eye(2)[[0, 1, 1, 0, 0, 0]]
    np.savez(path, train_images=GREY, train_labels=one_hot, val_images=GREY[:2], test_images=GREY[:3])
    assert (read(path).labels.tolist(), len(read(path, "test"))) == ([0, 1, 1, 0, 0, 0], 3)
    np.savez(path, images=GREY, filenames=list("abcdef"))
    with pytest.raises(UserError, match="--no-classes"):
        read(path)


def test_labels_are_told_from_an_archives_other_arrays(tmp_path):
    path, names = tmp_path / "data.npz", np.array(list("abcdef"), dtype=object)
    np.savez(path, images=GREY, labels=np.char.encode(list("éabcde")), ids=np.arange(6), files=names)
    assert (read(path).classes, read(path).labels.tolist()) == (tuple("abcdeé"), [5, 0, 1, 2, 3, 4])
    np.savez(path, x_train=GREY, y_train=LABELS, x_test=GREY)
    assert (len(read(path).classes), read(path, "test").classes) == (3, ())
    np.savez(path, images=GREY, labels=names)
    assert len(read(path, classes=False)) == 6
    with pytest.raises(UserError, match="astype"):
        read(path)


@pytest.mark.parametrize(
    ("scale", "shift", "fits"), [(1.02, 0, True), (255, 0, False), (1 / 255, 0, False), (2, -1, False)]
)
def test_data_on_another_scale_than_the_models_is_refused(tmp_path, scale, shift, fits):
    np.save(tmp_path / "data.npy", GREY / 255 * scale + shift)
    with datasets.opened(tmp_path / "data.npy") as source:
        if fits:
            assert datasets.prepare(source, (12, 8), 1, (0, 1)).value_range == (0, 1)
        else:
            with pytest.raises(UserError, match="the model's run from 0 to 1"):
                datasets.prepare(source, (12, 8), 1, (0, 1))
