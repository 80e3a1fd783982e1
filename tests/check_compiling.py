"""What goes through the C++ compiler: a served network, and training. Run by `make slow-checks`."""

import json
import struct

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import denoised
from denoised.model import checkpoints
from denoised.model.loading import load_runner
from denoised.model.networks import int8, packed
from denoised.model.networks.fusion import fused
from denoised.model.runtime import compiler, devices, runner
from denoised.settings import Settings
from tests import models, test_cpu_form
from tests.deployment import run
from tests.pictures import file_of
from tests.test_compiler import MIB, add, held, use
from tests.test_text import PICTURE
from tests.test_training import LABELS, SHADES, state_of


def stack_permissions(library):
    """From the GNU_STACK program header of a 64-bit ELF file."""
    elf, gnu_stack = library.read_bytes(), 0x6474E551
    [start], (size, count) = struct.unpack_from("Q", elf, 32), struct.unpack_from("HH", elf, 54)
    flags = dict(struct.unpack_from("II", elf, start + i * size) for i in range(count))[gnu_stack]
    return "".join(letter for letter, bit in {"r": 4, "w": 2, "x": 1}.items() if flags & bit)


@torch.no_grad()
def test_ncsnpp_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path / "cache"))
    models.save_ncsnpp(tmp_path / "model")
    model = checkpoints.load(str(tmp_path / "model"))
    [library] = compiler.libraries(model, torch.float32, [2]).values()
    x, condition = torch.randn(2, *model.shape), model.unet.condition(torch.tensor([10.0, 1900.0]), None)
    torch.testing.assert_close(library(x, condition), model.unet(x, condition), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not int8.is_supported(), reason="needs VNNI or AMX")
def test_int8_draws_nearly_what_fp32_does_and_the_same_in_any_batch(pets, tmp_path, monkeypatch):
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path))
    request = {"sampler": "dpmpp-sde", "steps": 5}
    expected = np.array(denoised.load(pets, device="cpu", precision="fp32").generate(n=11, seed=0, **request), float)
    monkeypatch.setattr(runner, "COMPILE_FROM_FLOP", 0)
    model = denoised.load(pets, device="cpu", precision="int8")
    together, [alone] = model.generate(n=11, seed=0, **request), model.generate(seed=6, **request)
    assert json.loads(alone.info["denoised"])["precision"] == "int8" and alone.tobytes() == together[6].tobytes()
    assert 0 < np.abs(np.array(together) - expected).mean() < 4


@pytest.mark.parametrize("model", ["pets", "text"])
@torch.no_grad()
def test_the_form_that_a_gpu_compiles_is_traced_whole(request, model):
    checkpoint = checkpoints.load(str(request.getfixturevalue(model)))
    unet, x = checkpoint.unet, torch.randn(2, *checkpoint.state_shape)
    condition = unet.condition_of(torch.tensor([10.0, 900.0]), [unet.any_condition()] * 2)
    traced = torch.compile(fused(unet, x.dtype, for_compiler=True), fullgraph=True, dynamic=False, backend="aot_eager")
    torch.testing.assert_close(traced(x, condition), unet(x, condition), atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DENOISED_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.mark.usefixtures("kernel_cache")
class TestKernels:
    @settings(max_examples=200, deadline=None, derandomize=True)
    @given(st.tuples(*test_cpu_form.STRIPS), st.tuples(*test_cpu_form.ATTENTION))
    def test_they_serve_any_size(self, strips, attention):
        kernels = compiler.kernels(torch.float32)
        test_cpu_form.check_strips(kernels, *strips)
        test_cpu_form.check_attention(kernels, *attention)

    def test_a_call_leaves_no_memory_behind(self):
        kernels, scores = compiler.kernels(torch.float32), torch.zeros(256, 1024, dtype=torch.int32)
        before = psutil.Process().memory_info().rss
        for _ in range(500):
            kernels.attention_weights(scores)
        assert psutil.Process().memory_info().rss - before < 100 * MIB

    @pytest.mark.parametrize(("precision", "levels"), [("fp32", 0.1), ("bf16", 3)])
    def test_a_text_model_draws_and_edits_with_them(self, text, precision, levels, monkeypatch, caplog):
        if not packed.is_supported(devices.DTYPES[precision]):
            pytest.skip(f"oneDNN has no {precision} on this processor")

        def pictures(model):
            request = {"prompt": "a fox", "seed": 1, "steps": 4, "guidance": 2, "width": 28, "height": 12}
            drawn = model.generate(n=2, **request)
            assert drawn[0].tobytes() == model.generate(**request)[0].tobytes()
            return np.array([*drawn, *model.edit(file_of(PICTURE), **request)], float)

        expected = pictures(denoised.load(text, device="cpu", precision="fp32"))
        monkeypatch.setattr(runner, "KERNELS_FROM_FLOP", 0)
        assert load_runner(str(text), Settings(device="cpu", precision=precision)).form == "compiled"
        assert np.abs(pictures(denoised.load(text, device="cpu", precision=precision)) - expected).mean() < levels
        assert "not using" not in caplog.text


def test_a_library_is_compiled_once_and_needs_no_executable_stack(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("DENOISED_CACHE_DIR", str(tmp_path))
    (cache := tmp_path / "compiled").mkdir()
    model = checkpoints.load(str(tiny))
    add(cache, "old.so", 2048 * MIB, last_used=1)
    [fresh] = compiler.libraries(model, torch.float32, [2]).values()
    [path] = cache.iterdir()
    assert path.name.startswith(model.fingerprint)
    assert stack_permissions(path) == "rw"

    monkeypatch.setenv("CXX", "no-such-compiler")
    [cached] = compiler.libraries(model, torch.float32, [2]).values()
    add(cache, "large.so", 2048 * MIB, last_used=1)
    use("large.so")
    assert held(cache) == {"large.so"}  # Both libraries must go on working without their file.
    with torch.no_grad():
        x = torch.randn(2, *model.shape)
        condition = model.unet.condition(torch.tensor([10.0, 900.0]), torch.zeros(2, dtype=torch.long))
        for library in (fresh, cached):
            torch.testing.assert_close(library(x, condition), model.unet(x, condition), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("two_threads")  # With one, no sum could depend on the order in which threads finish.
def test_training_is_compiled_by_default_follows_the_uncompiled_and_resumes_exactly(tmp_path, monkeypatch):
    np.savez(data := tmp_path / "shades.npz", images=SHADES, labels=LABELS)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(kernels := tmp_path / "kernels"))

    def train(name, steps, **settings):
        flags = ["--out", tmp_path / name, "--steps", steps, "--batch", 8, "--seed", 1]
        result = run("train", data, *flags, seconds=1200, device="cpu", **settings)
        assert result.returncode == 0, result.stderr
        return result.stderr

    train("uncompiled", 40, compile=False)
    assert not any(kernels.rglob("*.so"))
    train("unbroken", 40)
    assert json.loads((tmp_path / "unbroken/training/plan.json").read_text())["compiled"] and any(kernels.rglob("*.so"))
    train("broken", 15)
    assert "resuming at step 15" in train("broken", 40)

    uncompiled, unbroken, broken = (state_of(tmp_path / name) for name in ("uncompiled", "unbroken", "broken"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    # The skip connections let the loss fall even if whole levels get no gradient.
    assert [name for name in unbroken if uncompiled[name].any() and not unbroken[name].any()] == []
    assert unbroken["losses"][-5:].mean() < 0.7 * unbroken["losses"][:5].mean()
    torch.testing.assert_close(unbroken["losses"], uncompiled["losses"], rtol=0.05, atol=0)
    ours, theirs = (state["weight/conv_out.weight"] for state in (unbroken, uncompiled))  # It starts at zero.
    assert 0 < (ours - theirs).norm() < 0.1 * theirs.norm()
