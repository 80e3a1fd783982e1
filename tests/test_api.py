"""The HTTP contract, against real processes."""

import io
import json
import socket
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.pictures import png
from tests.deployment import eventually

LONG = {"n": 64, "sampler": "ddpm"}


def test_a_job_from_post_to_pictures(client):
    response = client.post("/v1/generate", json={"n": 4, "seed": 7, "sampler": "ddim", "steps": 20})
    assert response.status_code == 202
    assert response.headers["location"] == f"/v1/jobs/{response.json()['id']}"
    job = client.ended(response.json())
    assert (job["status"], job["attempts"], job["error"], job["queue_position"]) == (
        "succeeded",
        1,
        None,
        None,
    )
    assert job["progress"] == {"done": 80, "total": 80, "fraction": 1}
    assert [(image["index"], image["seed"]) for image in job["images"]] == [(0, 7), (1, 8), (2, 9), (3, 10)]
    times = [datetime.fromisoformat(job[f"{name}_at"]) for name in ("created", "started", "finished", "expires")]
    assert times == sorted(times)
    assert (times[3] - times[2]).total_seconds() == pytest.approx(24 * 3600)
    assert (job["seeds"], job["grid_columns"]) == ([7, 8, 9, 10], 2)

    pictures = client.pictures(job)
    archive = zipfile.ZipFile(io.BytesIO(client.get(job["urls"]["zip"]).content))
    assert {name: archive.read(name) for name in archive.namelist()} == {f"{7 + i}.png": pictures[i] for i in range(4)}
    grid = png.decode(client.get(job["urls"]["grid"]).content)
    assert np.array_equal(grid[8:, :8], png.decode(pictures[2]))
    assert np.array_equal(png.decode(client.get(job["urls"]["preview"]).content), grid)


@pytest.mark.parametrize(
    "body", [b"", b"{}", b'{"n": null}', '{"n": 1}'.encode("utf-8-sig"), '{"n": "1"}'.encode("utf-16")]
)
def test_every_default_is_resolved(client, body):
    job = client.post(
        "/v1/generate", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"}
    ).json()
    assert job["request"].keys() == {"model", "fingerprint", "n", "seed", "sampler", "steps"}
    assert client.draw(**job["request"]) == client.pictures(job)


def test_a_png_says_how_it_was_made(client):
    picture = client.draw(model="pets", n=3, seed=2**32 - 1, label="CHÈVRE", eta=0.5, steps=5)[2]
    made = png.provenance(picture)
    assert made.keys() == {"format", "request", "precision", "device"}
    assert made["request"] | {"fingerprint": ""} == {
        **{"model": "pets", "fingerprint": "", "n": 1, "seed": 1, "sampler": "ddim", "steps": 5},
        **{"eta": 0.5, "label": "chèvre", "label_pin": "1:chèvre", "guidance": 2},
    }
    assert client.draw(**made["request"]) == [picture]


@pytest.mark.parametrize(
    "fields", [{}, {"sampler": "ddpm", "steps": 30}, {"model": "pets", "sampler": "pc", "steps": 100}]
)
def test_a_seed_is_a_picture_under_any_load(client, fields):
    [alone] = client.draw(seed=7, **fields)
    client.submit(n=5, sampler="ddpm")
    client.submit(model="pets", n=3, steps=333, eta=1)
    assert client.draw(seed=4, n=8, **fields)[3] == alone


def test_labels_and_guidance_change_the_picture(client):
    def pixels(**fields):
        return png.decode(client.draw(model="pets", seed=4, **fields)[0]).tobytes()

    assert pixels(label="chèvre") == pixels(label=1) == pixels(label="1") == pixels()  # 4 mod 3 classes
    assert len({pixels(label=0), pixels(label=1), pixels(label=1, guidance=1)}) == 3


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"num_images": 2}, 422, "use n"),
        ({"prompt": "a cat"}, 422, "takes no text"),
        ({"sed": 1}, 422, "did you mean seed"),
        ({"n": 257}, 422, "n=257 must be a whole number from 1 to 256"),
        ({"n": True}, 422, "n=True"),
        ({"seed": -1}, 422, "seed=-1 must be a whole number from 0 to 4294967295"),
        ({"steps": 1001}, 422, "steps=1001 must be from 1 to 1000"),
        ({"sampler": "heun"}, 422, "sampler='heun' is not offered by tiny; choose from 'ddpm'"),
        ({"sampler": "fitted"}, 422, "not offered"),
        ({"sampler": "unipc", "eta": 1}, 422, "'ddim' only"),
        ({"model": "nope"}, 422, "'tiny'"),
        ({"label": 1}, 422, "has no classes"),
        ({"guidance": 3}, 422, "not trained for guidance"),
        ({"model": "pets", "label": 3}, 422, "'cat'"),
        ({"strength": 0.5}, 422, "/v1/edit"),
        ({"fingerprint": "0" * 16}, 409, "no worker offers"),
        ([1], 422, "JSON object"),
        (b"n=2", 400, "must be JSON"),
        (b'{"eta": NaN}', 422, "eta=nan"),
        (b'{"\\ud800": 1}', 422, "ud800"),
        (b"[" * 50_000, 400, "must be JSON"),
        (b" " * 70_000, 413, "65,536"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_problem_and_queues_nothing(client, body, status, words):
    before = client.get("/v1/jobs?limit=1").json()["jobs"]
    response = client.post("/v1/generate", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert words in response.json()["detail"]
    assert [job["id"] for job in client.get("/v1/jobs?limit=1").json()["jobs"]] == [job["id"] for job in before]


values = st.none() | st.booleans() | st.integers(-2, 12) | st.floats() | st.text(max_size=5) | st.lists(st.none())
any_fields = st.dictionaries(
    st.sampled_from(["n", "seed", "steps", "eta", "label", "guidance", "sampler", "x"]), values
)
sound_fields = st.fixed_dictionaries(
    {"n": st.integers(1, 3), "steps": st.integers(1, 4)},
    optional={
        "seed": st.integers(0, 2**32 - 1),
        "label": st.integers(0, 2) | st.just("cat"),
        "guidance": st.floats(0, 30),
        "sampler": st.sampled_from(["ddpm", "ddim", "dpmpp", "dpmpp-sde", "unipc"]),
    },
)


def test_any_body_is_refused_or_drawn(client):
    def outcome(fields):
        body = json.dumps(fields | {"model": "pets"})
        response = client.post("/v1/generate", content=body, headers={"Prefer": "wait"})
        if response.status_code == 422:
            return "refused"
        job = response.json()
        assert (job["status"], len(job["images"])) == ("succeeded", job["request"]["n"])
        return "drawn"

    outcomes = set()

    @given(sound_fields, any_fields)
    def try_bodies(sound, anything):
        assert outcome(sound) == "drawn"
        outcomes.add(outcome(anything))

    try_bodies()
    assert outcomes == {"refused", "drawn"}


def test_limits_hold_without_a_declared_length(client):
    assert client.post("/v1/generate", content=iter([b" " * 40_000] * 2)).status_code == 413
    assert "in the body" in client.post("/v1/generate?n=2").json()["detail"]


def test_a_wrong_route_or_format_points_to_the_right_one(client):
    for response in (client.get("/v1/generate"), client.post("/generate")):
        assert "POST /v1/generate" in response.json()["detail"]
    assert "image/png" in client.post("/v1/generate", headers={"Accept": "image/jpeg"}).json()["detail"]


def test_waiting(client):
    assert client.post("/v1/generate", headers={"Prefer": "respond-async, wait=30"}).status_code == 200
    response = client.post("/v1/generate", json=LONG, headers={"Prefer": "wait=0.1"})
    assert (response.status_code, response.json()["finished_at"]) == (202, None)
    job = client.submit(steps=40)
    assert client.get(f"/v1/jobs/{job['id']}", headers={"Prefer": "wait"}).json()["status"] == "succeeded"


def test_a_wait_that_cannot_be_met_is_no_error(client, shared):
    assert client.post("/v1/generate", headers={"Prefer": 'WAIT = "600"'}).json()["status"] == "succeeded"
    assert client.post("/v1/generate", headers={"Prefer": "wait=soon"}).status_code == 202
    impatient = shared.start_api(max_wait_seconds=0.1, default_model="tiny").client
    assert impatient.post("/v1/generate", json=LONG, headers={"Prefer": "wait=600"}).status_code == 202


def test_asking_for_the_picture_itself(client):
    accept = {"Accept": "image/png"}
    assert [client.post("/v1/generate", json={"seed": 1}, headers=accept).content] == client.draw(seed=1)
    assert png.decode(client.post("/v1/generate", json={"n": 5}, headers=accept).content).shape == (16, 24, 3)
    late = client.post("/v1/generate", json=LONG, headers=accept | {"Prefer": "wait=0.1"})
    assert late.status_code == 504
    assert client.get(late.json()["instance"]).json()["status"] in ("queued", "running")


@pytest.mark.parametrize(("header", "status"), [("X-Other: 1", "canceled"), ("Idempotency-Key: hang-up", "running")])
def test_hanging_up_cancels_unless_the_job_can_be_found_again(client, header, status):
    body = json.dumps(LONG | {"seed": len(header)})
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
        head = f"POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nAccept: image/png\r\n{header}\r\n"
        line.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        job = eventually(lambda: [j for j in client.get("/v1/jobs").json()["jobs"] if j["status"] == "running"])[0]
    client.draw(steps=30)
    assert client.job(job)["status"] == status


def test_a_short_job_does_not_wait_for_long_ones(client):
    long_jobs = [client.submit(**LONG) for _ in range(3)]
    client.running(long_jobs[0])
    client.draw()
    assert client.job(long_jobs[0])["progress"]["fraction"] < 0.1
    assert [client.job(job)["queue_position"] for job in long_jobs] == [None, 1, 2]


def test_progress_previews_and_cancelling(client):
    job = client.running(client.submit(n=9, seed=2**32 - 1, sampler="ddpm"))
    preview = png.decode(client.get(job["urls"]["preview"]).content)
    assert preview.shape == (24, 24, 3)
    assert (job["images"], job["seeds"], job["grid_columns"]) == ([], [2**32 - 1, *range(8)], 3)
    assert preview[:8, :8].std() > 0 == preview[16:, 16:].std()
    early = client.get(f"/v1/jobs/{job['id']}/images/8.png")
    assert (early.status_code, early.headers["retry-after"]) == (409, "1")
    assert client.get(f"/v1/jobs/{job['id']}/images/9.png").status_code == 404

    cancelled = client.post(f"/v1/jobs/{job['id']}/cancel").json()
    assert cancelled["status"] == "canceled"
    client.draw()
    assert client.post(f"/v1/jobs/{job['id']}/cancel").json() == cancelled
    assert client.delete(f"/v1/jobs/{job['id']}").status_code == 204
    assert client.get(f"/v1/jobs/{job['id']}").status_code == 404


def test_previews_are_not_made_until_asked_for(client, shared):
    job = client.when(client.submit(sampler="ddpm"), lambda job: job["progress"]["done"] > 100)
    assert not shared.redis.exists(f"denoised:previews:{job['id']}")
    client.get(job["urls"]["preview"])
    assert shared.redis.hexists(f"denoised:previews:{job['id']}", 0)


def test_events_carry_the_job_until_it_ends(client):
    job = client.submit(n=2, sampler="ddpm", steps=300)
    lines = client.get(job["urls"]["events"]).text.splitlines()
    jobs = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    done = [job["progress"]["done"] for job in jobs]
    assert done == sorted(done) and len(set(done)) > 2
    assert jobs[-1] == client.job(job) and lines[-3] == "id: end"
    assert client.get(job["urls"]["events"], headers={"Last-Event-ID": "end"}).status_code == 204


def test_a_burst_all_queues_and_pages(client):
    with ThreadPoolExecutor(20) as pool:
        jobs = list(pool.map(lambda seed: client.submit(seed=seed, steps=1), range(100)))
    listed, url = [], "/v1/jobs?limit=7"
    while url:
        page = client.get(url).json()
        listed, url = listed + page["jobs"], page["next"]
    assert {job["id"] for job in listed[:100]} == {job["id"] for job in jobs}
    assert len({job["id"] for job in listed}) == len(listed)
    assert all(client.ended(job)["status"] == "succeeded" for job in jobs)


def test_an_idempotency_key_makes_one_job(client):
    def post(body):
        return client.post("/v1/generate", content=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(post, ['{"n": 2, "steps": 3}', '{"steps":3,"n":2}'] * 4))
    assert len({answer.json()["id"] for answer in answers}) == 1
    assert post('{"n": 3}').status_code == 422


def test_cards_health_metrics_and_docs(client):
    tiny, pets = client.get("/v1/models").json()["models"]
    assert [tiny[field] for field in ("name", "width", "channels", "classes", "workers")] == [
        "tiny",
        8,
        3,
        [],
        1,
    ]
    assert (pets["width"], pets["height"], pets["classes"][0]) == (12, 8, "cat")
    assert (tiny["defaults"]["strength"], tiny["defaults"]["masked_strength"]) == (0.5, 1)
    assert all(client.get(path).status_code == 200 for path in ("/healthz", "/readyz", "/docs"))

    def metrics():
        lines = client.get("/metrics").text.splitlines()
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}

    client.draw()
    before = metrics()
    client.draw(n=2, steps=5)
    after = metrics()
    assert after['denoised_jobs_total{status="succeeded"}'] - before['denoised_jobs_total{status="succeeded"}'] == 1
    assert after["denoised_run_seconds_count"] - before["denoised_run_seconds_count"] == 1
    assert after["denoised_evaluations_total"] - before["denoised_evaluations_total"] == 10
    assert after[f'denoised_live_workers{{fingerprint="{tiny["fingerprint"]}",model="tiny"}}'] == 1
