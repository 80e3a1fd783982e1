"""Text to picture, beside diffusers' Stable Diffusion pipelines."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers import DDIMScheduler, EulerAncestralDiscreteScheduler, EulerDiscreteScheduler, StableDiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict

import denoised
from denoised.errors import UserError
from denoised.model import checkpoints
from denoised.model.checkpoints import weights
from denoised.model.loading import pipeline_for
from denoised.model.networks.cpu_form import cpu_form
from denoised.model.networks.fusion import SubpixelUpsample, fused
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.text_unet import EncodedText
from denoised.model.runtime.runner import ModelRunner
from denoised.pictures import png
from denoised.settings import parse_model
from tests import text_models
from tests.commands import call
from tests.deployment import ROOT, eventually, pause, resume
from tests.forking import ForkingDeployment
from tests.pictures import file_of, pixels
from tests.text_models import SCHEDULE, TOKENS

PROMPT = "A red fox, é!"
PICTURE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), dtype=np.uint8)
MASK = np.tile(np.arange(24) < 7, (16, 1))
DDIM = {"clip_sample": False, "set_alpha_to_one": False}


def load(folder):
    return denoised.load(folder, device="cpu", precision="fp32")


@pytest.fixture(scope="module")
def model(text):
    return load(text)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """Its checker objects to some of the first seeds' pictures. Returns the folder, and diffusers' verdicts."""
    folder, made = tmp_path_factory.mktemp("models") / "checked", text_models.pipeline(checked=True)

    def draw():
        generators = [torch.Generator().manual_seed(seed) for seed in range(6)]
        return made([PROMPT] * 6, width=24, num_inference_steps=3, height=16, generator=generators)

    checker = made.safety_checker
    inputs = made.feature_extractor(draw().images, return_tensors="pt").pixel_values
    with torch.no_grad():
        embeddings = checker.visual_projection(checker.vision_model(inputs)[1])
    checker.concept_embeds.data[0] = embeddings[0] - embeddings.mean(dim=0)
    nearness = torch.cosine_similarity(embeddings, checker.concept_embeds[:1]).sort().values
    widest = nearness.diff().argmax()
    checker.concept_embeds_weights.data[0] = nearness[widest : widest + 2].mean()
    made.save_pretrained(folder)
    verdicts = draw().nsfw_content_detected
    assert any(verdicts) and not all(verdicts)
    return folder, verdicts


CHECKED_REQUEST = {"prompt": PROMPT, "width": 24, "n": 6, "seed": 0, "sampler": "euler", "steps": 3}


@pytest.mark.parametrize("family", text_models.UNETS)
@torch.no_grad()
def test_every_form_of_the_unet_is_diffusers(tmp_path, family):
    oracle, unet = text_models.save(tmp_path, family).unet, checkpoints.load(str(tmp_path)).unet
    x, timesteps = torch.randn(2, oracle.config.in_channels, 6, 10), torch.tensor([3.0, 801.5])
    texts, pooled = torch.randn(2, TOKENS, oracle.config.cross_attention_dim), torch.randn(2, 12)
    added = {"text_embeds": pooled, "time_ids": torch.tensor([[12.0, 20, 0, 0, 12, 20]] * 2)}
    expected = oracle(x, timesteps, texts, added_cond_kwargs=added).sample
    prompts = [unet.prompt(EncodedText(texts[i], pooled[i]), 12, 20, x[i, 4:]) for i in range(2)]
    for form in (unet, fused(unet, torch.float32), cpu_form(unet, torch.float32, Kernels(), unet.small_blocks(8))):
        torch.testing.assert_close(
            form(x[:, :4], unet.condition_of(timesteps, prompts)), expected, atol=1e-4, rtol=1e-4
        )


def test_the_unets_weights_stay_in_their_file_even_if_it_is_replaced(text, model, tmp_path):
    folder = shutil.copytree(text, tmp_path / "replaced")
    checkpoint = checkpoints.load(str(folder))
    stored = sum(tensor.numel() for tensor in checkpoint.stored_unet.values())
    assert sum(weight.numel() for weight in checkpoint.unet.parameters()) < stored / 4
    shutil.rmtree(folder)
    text_models.save(folder, "sd2")
    assert checkpoint.fingerprint == checkpoints.load(str(text)).fingerprint

    before = pipeline_for(ModelRunner(checkpoint, torch.device("cpu"), "fp32"))
    [drawn] = before.draw(before.recipe(before.samplers.table("euler", 2)), [1]).pixels
    assert np.array_equal(drawn, model.generate(seed=1, sampler="euler", steps=2)[0])


def test_a_file_that_is_overwritten_during_loading_is_refused(text, tmp_path):
    folder = shutil.copytree(text, tmp_path / "overwritten")
    checkpoint, [file] = checkpoints.load(str(folder)), (folder / "unet").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="was overwritten"):
        ModelRunner(checkpoint, torch.device("cpu"))


def test_the_plain_form_reads_its_weights_once(text, monkeypatch):
    monkeypatch.setattr(SubpixelUpsample, "forward", lambda _, x, __: x.repeat(1, 1, 2, 2))
    checkpoint = checkpoints.load(str(text))
    assert ModelRunner(checkpoint, torch.device("cpu")).form == "plain"
    assert weights.export(checkpoint.unet).keys() == checkpoint.stored_unet.keys()


@pytest.mark.parametrize(
    ("family", "sampler", "scheduler", "fields"),
    [
        ("sd1", "ddim", DDIMScheduler(**SCHEDULE, **DDIM), {"steps": 10}),
        ("sd1", "ddim", DDIMScheduler(**SCHEDULE, **DDIM), {"steps": 7, "guidance": 1}),
        ("sd1", "euler", EulerDiscreteScheduler(**SCHEDULE), {"steps": 6, "negative_prompt": "blur"}),
        ("sd1", "euler-a", EulerAncestralDiscreteScheduler(**SCHEDULE), {"steps": 6, "guidance": 0}),
        ("sd2", "ddim", DDIMScheduler(**SCHEDULE, **DDIM, prediction_type="v_prediction"), {"steps": 4}),
        ("sd2", "euler", EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing"), {"steps": 1, "guidance": 1}),
        ("sd2", "euler-a", EulerAncestralDiscreteScheduler(**SCHEDULE, prediction_type="v_prediction"), {"steps": 5}),
        ("t5", "euler", EulerDiscreteScheduler(**SCHEDULE), {"steps": 4}),
        ("sdxl", "ddim", DDIMScheduler(**SCHEDULE, **DDIM, timestep_spacing="trailing"), {"steps": 6}),
        ("sdxl", "euler", EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="leading"), {"steps": 6}),
        ("sdxl", "euler", EulerDiscreteScheduler(**SCHEDULE), {"steps": 6, "negative_prompt": "blur", "guidance": 3}),
        (
            "sdxl",
            "euler-a",
            EulerAncestralDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing"),
            {"steps": 4, "guidance": 0},
        ),
    ],
)
def test_the_picture_is_the_pipelines(tmp_path, family, sampler, scheduler, fields):
    names = {"steps": "num_inference_steps", "guidance": "guidance_scale", "negative_prompt": "negative_prompt"}
    options = {names[name]: value for name, value in fields.items()} | {"width": 24, "height": 16}
    oracle = text_models.save(tmp_path, family, scheduler)
    [theirs] = oracle(PROMPT, generator=torch.Generator().manual_seed(11), **options).images
    ours, other = (
        np.asarray(load(tmp_path).generate(prompt=prompt, seed=11, sampler=sampler, width=24, **fields)[0], int)
        for prompt in (PROMPT, "a lake")
    )
    assert np.abs(ours - theirs).max() <= 2 < np.abs(other - theirs).max()


@pytest.mark.parametrize(
    ("sampler", "kind"),
    [("ddim", DDIMScheduler), ("euler", EulerDiscreteScheduler), ("euler-a", EulerAncestralDiscreteScheduler)],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_early_pipelines_outdated_settings_are_mended_as_diffusers_mends_them(text, tmp_path, sampler, kind):
    folder = shutil.copytree(text, tmp_path / "early")
    outdated = SCHEDULE | {"_class_name": "DDIMScheduler", "clip_sample": True, "steps_offset": 0}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(outdated))
    config = json.loads((folder / "unet/config.json").read_text()) | {"_diffusers_version": "0.2.2", "sample_size": 32}
    (folder / "unet/config.json").write_text(json.dumps(config))
    oracle, model = StableDiffusionPipeline.from_pretrained(folder), load(folder)
    oracle.scheduler = kind.from_config(oracle.scheduler.config)
    assert model.card.width == 2 * oracle.unet.config.sample_size == 128
    size = {"width": 16, "height": 16}
    [theirs] = oracle(PROMPT, generator=torch.Generator().manual_seed(1), num_inference_steps=5, **size).images
    [ours] = model.generate(PROMPT, seed=1, sampler=sampler, steps=5, **size)
    assert np.abs(np.asarray(ours, int) - theirs).max() <= 2


def test_files_as_older_libraries_saved_them(text, model, tmp_path):
    folder = shutil.copytree(text, tmp_path / "old")
    tensors = safetensors.torch.load((folder / "text_encoder/model.safetensors").read_bytes())
    nested = {f"text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in tensors.items()}
    (folder / "text_encoder/model.safetensors").unlink()
    positions = {"text_model.embeddings.position_ids": torch.arange(TOKENS)[None]}
    torch.save(nested | positions, folder / "text_encoder/pytorch_model.bin")
    vocabulary = json.loads((folder / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer/tokenizer.json").unlink()
    (folder / "tokenizer/vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    request = {"prompt": PROMPT, "seed": 1, "steps": 2}
    assert load(folder).generate(**request)[0].tobytes() == model.generate(**request)[0].tobytes()
    assert load(folder).card.fingerprint == model.card.fingerprint

    del nested["text_model.final_layer_norm.bias"]
    torch.save(nested, folder / "text_encoder/pytorch_model.bin")
    with pytest.raises(UserError, match=r"lacks final_layer_norm\.bias"):
        load(folder)
    shutil.copy(text / "text_encoder/model.safetensors", folder / "text_encoder")
    (folder / "tokenizer/vocab.json").unlink()
    with pytest.raises(UserError, match="tokenizer holds no vocabulary"):
        load(folder)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": "x" * (TOKENS - 1)}, f"prompt has {TOKENS - 1} tokens, and the model takes at most {TOKENS - 2}"),
        ({"negative_prompt": "x" * 40}, "negative_prompt has 40 tokens"),
        ({"negative_prompt": "blur", "guidance": 1}, "needs a guidance above 1"),
        ({"width": 18}, "width=18 must be a multiple of 4 from 4 to 32"),
        ({"width": 2, "height": 36}, "width=2 and height=36 must be"),
        ({"label": 0}, "has no classes"),
        ({"prompt": ["a", "b"]}, "prompt should be a valid string"),
    ],
)
def test_what_does_not_fit_is_refused(model, fields, words):
    with pytest.raises(UserError, match=words):
        model.generate(**fields)


def test_a_turbo_models_defaults_are_set_after_its_name(text):
    spec = f"turbo={text}?sampler=euler&steps=2&guidance=0"
    assert [parse_model(each).name for each in (spec, spec.removeprefix("turbo="))] == ["turbo", "text"]
    [picture] = load(spec).generate(prompt="x" * (TOKENS - 2))
    request = json.loads(picture.info["denoised"])["request"]
    assert [request[field] for field in ("model", "sampler", "steps", "guidance")] == ["turbo", "euler", 2, 1]
    for options, words in [("step=2", "step='2': not implemented"), ("steps=5000", "from 1 to 1000")]:
        with pytest.raises(UserError, match=words):
            load(f"{text}?{options}")


@pytest.mark.parametrize("family", ["sd1", "inpainting"])
def test_edits_at_another_size_keep_what_is_outside_the_mask(tmp_path, family):
    text_models.save(tmp_path, family)
    model, fields = load(tmp_path), {"width": 24, "steps": 4, "resample": 1, "seed": 1}
    fox, lake = (
        np.asarray(model.edit(file_of(PICTURE), file_of(MASK), prompt=p, **fields)[0]) for p in ("fox", "lake")
    )
    assert (fox == PICTURE)[~MASK].all() and (fox != lake)[MASK].mean() > 0.5
    assert model.generate(steps=2)[0].size == model.edit(file_of(PICTURE), steps=2)[0].size == (16, 16)


def test_the_docs_recipe_turns_a_lora_into_a_folder(text, model, tmp_path, monkeypatch):
    adapted = text_models.pipeline()
    adapted.unet.add_adapter(
        LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False)
    )
    adapted.save_lora_weights(tmp_path, get_peft_model_state_dict(adapted.unet), weight_name="style.safetensors")
    [theirs] = adapted(PROMPT, generator=torch.Generator().manual_seed(1), num_inference_steps=3).images

    [recipe] = [
        b for b in re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S) if "lora" in b
    ]
    monkeypatch.chdir(tmp_path)
    exec(recipe.replace("stable-diffusion-v1-5/stable-diffusion-v1-5", str(text)), {})
    ours, plain = (
        each.generate(prompt=PROMPT, seed=1, sampler="euler", steps=3)[0] for each in (load("styled"), model)
    )
    assert np.abs(np.asarray(ours, int) - theirs).max() <= 2 < np.abs(np.asarray(plain, int) - theirs).max()


def test_the_safety_checker_gives_diffusers_verdicts_unless_it_is_turned_off(checked):
    folder, verdicts = checked
    with pytest.raises(denoised.Withheld, match=f"withheld {sum(verdicts)} of 6") as refusal:
        load(folder).generate(**CHECKED_REQUEST)
    assert [image is None for image in refusal.value.images] == verdicts
    unchecked = load(f"{folder}?safety_checker=off")
    assert len(unchecked.generate(**CHECKED_REQUEST)) == 6
    assert unchecked.card.fingerprint != load(folder).card.fingerprint  # So that they share no queue.
    blurred, sharp = (next(each.trajectory(seed=1, width=32, height=32))[0] for each in (load(folder), unchecked))
    assert (
        np.abs(np.diff(np.asarray(blurred, int), axis=0)).mean()
        < np.abs(np.diff(np.asarray(sharp, int), axis=0)).mean() / 2
    )


@pytest.fixture(scope="module")
def service(tmp_path_factory, text, checked):
    with ForkingDeployment(tmp_path_factory.mktemp("text"), default_model="text", precision="fp32") as deployment:
        deployment.start_redis()
        deployment.worker = deployment.start_worker(text, checked[0], wait=False)
        deployment.client = deployment.start_api().client
        deployment.await_log(deployment.worker, "is serving")
        yield deployment


@pytest.mark.processes
class TestServed:
    def test_sizes_and_prompts_share_a_worker_and_change_no_bytes(self, service, model):
        client = service.client
        requests = [
            {"prompt": prompt, "seed": 3, "steps": 12, "n": 2, "width": width, "height": height}
            for prompt, width, height in [("<b>hunter2\n", 16, 16), (PROMPT, 32, 8), ("", 8, 12), ("lake", 32, 8)]
        ]
        alone = [client.draw(**request) for request in requests]
        pause(service.worker)
        jobs = [client.submit(**request) for request in requests]
        assert client.metric("queued_evaluations") == 48 * (3 + 0.375)
        assert pixels(client.get(jobs[1]["urls"]["preview"]).content).shape == (8, 64, 3)
        resume(service.worker)
        assert [client.pictures(job) for job in jobs] == alone
        assert client.draw(**png.provenance(alone[1][1])["request"]) == alone[1][1:]
        assert np.array_equal(png.decode(alone[1][0]), model.generate(**requests[1])[0])
        assert client.post("/v1/generate", json={"prompt": "hunter2" * 9}).status_code == 422
        pause(service.worker)
        damaged = client.submit(prompt="hunter2")
        service.redis.hset(f"rq:job:{damaged['id']}", "description", '{"prompt": "hunter2"}')
        resume(service.worker)
        service.await_log(service.worker, "malformed payload", 10)
        assert "hunter2" not in service.logs()

    def test_a_long_prompt_is_refused_at_once_even_after_redis_lost_the_tokenizer(self, service):
        service.redis.delete(*service.redis.keys("denoised:tokenizers:*"))
        client = service.start_api().client
        refusal = eventually(
            lambda: (r := client.post("/v1/generate", json={"prompt": "x" * 30})).status_code != 503 and r
        )
        assert (refusal.status_code, "prompt has 30 tokens" in refusal.text) == (422, True)

    def test_a_withheld_picture_is_reported_and_never_stored(self, service, checked, tmp_path):
        client, (_, verdicts) = service.client, checked
        job = client.ended(client.submit(model="checked", **CHECKED_REQUEST))
        withheld = [index for index, verdict in enumerate(verdicts) if verdict]
        assert (job["status"], job["withheld"], len(job["images"])) == ("succeeded", withheld, 6 - len(withheld))
        assert service.redis.hlen(f"denoised:files:{job['id']}") == len(job["images"])
        assert all(client.get(job["urls"][kind]).is_success for kind in ("grid", "zip", "preview"))
        one = CHECKED_REQUEST | {"model": "checked", "n": 1, "seed": withheld[0]}
        inline = client.post("/v1/generate", json=one, headers={"Accept": "image/png"})
        for refusal in (inline, client.get(f"/v1/jobs/{job['id']}/images/{withheld[0]}.png")):
            assert (refusal.status_code, "safety checker has withheld" in refusal.text) == (409, True)

        flags = [f"--{name}={value}" for name, value in (CHECKED_REQUEST | {"model": "checked"}).items()]
        result = call("generate", "--url", client.base_url, "--out", tmp_path, *flags)
        assert f"{len(withheld)} of the 6 pictures are missing; the model's safety checker" in result.stderr
        assert len(list(tmp_path.glob("*.png"))) == len(job["images"])

    def test_a_set_from_a_file_of_prompts_has_its_captions(self, service, tmp_path):
        def generate(text, *flags):
            (tmp_path / "prompts.txt").write_bytes(text.encode("utf-8-sig"))
            flags = ["--prompts", tmp_path / "prompts.txt", "--seed", 5, "--steps", 2, *flags]
            return call("generate", "--url", service.client.base_url, "--out", tmp_path / "set", *flags)

        refused = generate(f"a fox\r\n\r\n {PROMPT} \r\n{'x' * 30}\r\na fox")
        assert "1 of the 4 pictures are missing; 'xxxx" in refused.stderr and (tmp_path / "set/8.png").exists()
        assert generate(f"a fox\n{PROMPT}\na lake\n", "-n", 4).returncode == 0
        rows = [json.loads(line) for line in (tmp_path / "set/metadata.jsonl").read_text().splitlines()]
        texts = ["a fox", PROMPT, "a lake", "a fox"]
        assert rows == [{"file_name": f"{seed}.png", "text": text} for seed, text in enumerate(texts, 5)]
        assert [(tmp_path / "set/7.png").read_bytes()] == service.client.draw(prompt="a lake", seed=7, steps=2)
        assert "was drawn from another prompt" in generate("a dog").stderr

    def test_a_job_resumes_in_mid_denoising(self, service, text):
        client, fields = service.client, {"prompt": PROMPT, "sampler": "euler-a", "steps": 150, "seed": 1, "width": 24}
        undisturbed, before = client.draw(**fields), client.metric("evaluations_total")
        job = client.running(client.submit(**fields))
        service.worker.terminate()
        assert 0 < client.when(job, lambda job: job["status"] == "queued")["progress"]["fraction"] < 1
        service.start_worker(text)
        assert client.pictures(job) == undisturbed and client.metric("evaluations_total") - before == 300
