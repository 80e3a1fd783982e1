"""Briefly trained checkpoints give pictures by default. Run by `make slow-checks`."""

import pytest

from denoised.model import checkpoints
from denoised.model.sampling import fitted
from tests.brief_models import TRAINERS, count_bad
from tests.deployment import run

SEEDS = {"n": 32, "seed": 0}
BY_CHANCE = 3  # Each sampler draws other pictures, so a model's own failures fall differently.
GRAINY = 2  # The weakest models' grain is near the limit with any sampler, and a few pictures pass it.


@pytest.mark.parametrize("name", TRAINERS)
def test_no_sampler_on_the_card_is_worse_than_the_whole_chain(name, deployment, tmp_path):
    folder = tmp_path / name
    TRAINERS[name](folder)
    deployment.settings["cache_dir"] = tmp_path / "cache"
    result = run("calibrate", folder, "--steps", 8, "--images", 16, cache_dir=tmp_path / "cache")
    assert "The default stays" in result.stdout, result.stderr
    assert fitted.history(checkpoints.load(str(folder)))[0].default_steps is None
    deployment.start_worker(folder)
    client = deployment.start_api().client
    [card] = client.get("/v1/models").json()["models"]

    default = client.submit(**SEEDS)
    assert default["progress"]["total"] <= 30 * SEEDS["n"]
    chain_noisy, chain_blank = count_bad(client.draw(sampler="ddpm", **SEEDS))
    noisy, blank = count_bad(client.pictures(default))
    assert noisy <= chain_noisy + GRAINY and blank <= chain_blank + BY_CHANCE
    for sampler in set(card["samplers"]) - {"ddpm"}:
        assert count_bad(client.draw(sampler=sampler, **SEEDS))[0] <= chain_noisy + GRAINY, sampler

    assert client.submit(steps=8)["request"]["sampler"] == default["request"]["sampler"]
    assert "gives noisy pictures" in client.post("/v1/generate", json={"sampler": "unipc"}).json()["detail"]
    assert count_bad(client.draw(sampler="unipc", steps=15, n=256, seed=0))[0] > 0  # The refusal is true.
