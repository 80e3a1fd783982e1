"""Webhooks, and the metadata that rides along."""

import base64
import json
import subprocess
import sys
import time

import pytest
import rq
from hypothesis import given
from hypothesis import strategies as st
from standardwebhooks import Webhook

from denoised.errors import UserError
from denoised.jobs.options import GenerateSubmission
from denoised.jobs.validation import validate
from denoised.jobs.webhook_target import check_url
from denoised.launch.supervisor import STOP_SECONDS
from denoised.pictures import png
from denoised.queue import layout
from denoised.webhooks.signing import key_of, signed_headers
from tests.deployment import eventually, run
from tests.forking import ForkingDeployment
from tests.pictures import file_of, quarters
from tests.rigged_worker import CURSED_REQUEST
from tests.servers import WEBHOOK_SECRET, Receiver

LISTED = ["hooks.example", "Bücher.example:8443", "only.example:80", "[::1]:9"]
METADATA = {"order": 2**70, "price": 0.1 + 0.2, "empty": [[], {}, None], "note": '<b>é\n"\u0000'}


@pytest.fixture(scope="module")
def receiver():
    with Receiver(slow_seconds=1.6) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny, receiver):
    settings = {"webhook_hosts": receiver.host, "webhook_secret": WEBHOOK_SECRET, "webhook_workers": 2}
    with ForkingDeployment(tmp_path_factory.mktemp("webhooks"), **settings) as deployment:
        deployment.start_redis()
        deployment.webhooks = deployment.start_webhooks()
        deployment.start_worker(tiny, rig=["--fault", "nan"])
        deployment.client = deployment.start_api().client
        yield deployment


def settled(client, job):
    return client.when(job, lambda job: job["webhook"]["status"] in ("delivered", "failed"))["webhook"]


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example/a?b",
        " HTTP://HOOKS.example:81 ",
        "https://bücher.example:8443",
        "http://only.example",
        "http://[::1]:9/",
    ],
)
def test_listed_hosts_are_allowed(url):
    assert check_url(url, LISTED).is_absolute_url


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.example.other.example/secret",
        "https://sub.hooks.example/secret",
        "https://hooks.example:secret@other.example",
        "https://secret@hooks.example",
        "https://other.example/secret#hooks.example",
        "https://only.example/secret",
        "https://hooks.example:99999/secret",
        "ftp://hooks.example/secret",
        "hooks.example/secret",
        "https://hooks.example/secret\r\nX: y",
    ],
)
def test_others_are_refused_without_quoting_their_secrets(url):
    with pytest.raises(UserError, match="webhook") as refusal:
        check_url(url, LISTED)
    assert "secret" not in str(refusal.value)


@given(st.binary(min_size=16, max_size=64), st.binary())
def test_signatures_are_standard(key, body):
    secret = "whsec_" + base64.b64encode(key).decode()
    Webhook(secret).verify(body, signed_headers(key_of(secret), "id", int(time.time()), body), json_parse=False)


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ([1], "JSON object"),
        ("{broken", "JSON object"),
        ({"a": "é" * 2045}, "4,098 bytes"),
        ({"a": float("nan")}, "finite"),
        ({"a": "\ud800"}, "Unicode"),
        ({"a": json.loads("[" * 500 + "]" * 500)}, "nested"),
    ],
)
def test_bad_metadata_is_refused(metadata, words):
    with pytest.raises(UserError, match=words):
        validate(GenerateSubmission, {"metadata": metadata})


def test_metadata_comes_back_and_is_no_part_of_the_picture(client):
    job = client.ended(client.submit(metadata=METADATA))
    edit = client.post("/v1/edit", files={"image": file_of(quarters())}, data={"metadata": json.dumps(METADATA)}).json()
    assert job["metadata"] == edit["metadata"] == METADATA and job["webhook"] is None
    both_orders = [{"metadata": dict(items)} for items in (METADATA.items(), reversed(METADATA.items()))]
    repeats = [client.post("/v1/generate", json=fields, headers={"Idempotency-Key": "order"}) for fields in both_orders]
    assert repeats[0].json()["id"] == repeats[1].json()["id"]
    assert "metadata" not in job["request"] | png.provenance(client.pictures(job)[0])["request"]


def test_without_listed_hosts_or_a_secret_there_are_no_webhooks(client):
    refusal = client.post("/v1/generate", json={"webhook": "http://127.0.0.1:1"})
    assert (refusal.status_code, "DENOISED_WEBHOOK_HOSTS" in refusal.text) == (422, True)
    result = run("webhooks", webhook_hosts="127.0.0.1:1", webhook_secret="hunter2")
    assert result.returncode == 2 and "DENOISED_WEBHOOK_SECRET" in result.stderr and "hunter2" not in result.stderr


def test_undelivered_webhooks_count_against_redis_until_they_are_gone(deployment, tiny):
    client = deployment.start_api(webhook_hosts="127.0.0.1:1", max_redis_bytes="50kB", lease_seconds=1).client
    deployment.start_worker(tiny, lease_seconds=1)
    request = {"json": {"webhook": "http://127.0.0.1:1"}, "headers": {"Prefer": "wait"}}
    kept = client.post("/v1/generate", **request).json()
    for _ in range(20):
        if (response := client.post("/v1/generate", **request)).is_success:
            client.delete(response.json()["urls"]["job"])
    assert (response.status_code, "DENOISED_MAX_REDIS_BYTES" in response.text) == (503, True)
    rq.Queue(layout.WEBHOOK_QUEUE, deployment.redis).empty()
    assert "was removed" in settled(client, kept)["error"]
    eventually(lambda: client.metric("redis_bytes") < 5000)


@pytest.mark.processes
class TestDelivery:
    def test_every_ending_is_delivered_as_the_job(self, service, receiver):
        client, hook = service.client, {"webhook": receiver.url("/?key=hunter2"), "metadata": METADATA}
        jobs = [client.submit(n=2, **hook), client.submit(**CURSED_REQUEST, **hook)]
        jobs.append(client.submit(n=64, sampler="ddpm", **hook))
        assert jobs[2]["webhook"] == {"status": "waiting", "attempts": 0, "error": None}
        client.post(f"/v1/jobs/{jobs[2]['id']}/cancel")
        for job, status in zip(jobs, ["succeeded", "failed", "canceled"], strict=True):
            assert settled(client, job) == {"status": "delivered", "attempts": 1, "error": None}
            [request] = receiver.about(job)
            assert request["job"] | {"webhook": None} == client.job(job) | {"webhook": None, "status": status}
        assert "hunter2" not in service.logs() + client.get("/v1/jobs").text

    def test_a_failure_is_retried_even_after_the_job_is_gone(self, service, receiver):
        client = service.client
        receiver.answers |= {"/flaky": [500], "/moved": [307], "/gone": [410], "/expires": [503]}
        flaky, moved, gone = (client.submit(webhook=receiver.url(path)) for path in ("/flaky", "/moved", "/gone"))
        expiring = client.submit(webhook=receiver.url("/expires"), keep_seconds=1)
        first = client.when(moved, lambda job: job["webhook"]["attempts"])["webhook"]
        assert first == {"status": "pending", "attempts": 1, "error": "it answered 307, and redirects are not followed"}
        assert settled(client, gone) == {"status": "failed", "attempts": 1, "error": "it answered 410"}
        assert settled(client, flaky) == {"status": "delivered", "attempts": 2, "error": None}
        first, second = receiver.about(flaky)
        assert first["id"] == second["id"] and second["at"] - first["at"] > 1.9
        eventually(lambda: len(receiver.about(expiring)) == 2)
        assert "/redirected" not in [request["path"] for request in receiver.requests]
        assert "Traceback" not in service.logs()

        requeue = ["requeue", "--url", service.settings["redis_url"], "--queue", layout.WEBHOOK_QUEUE, "--all"]
        subprocess.run([sys.executable, "-m", "rq.cli", *requeue], check=True, capture_output=True)
        client.when(gone, lambda job: job["webhook"]["status"] == "delivered")

    def test_a_slow_receiver_holds_up_only_itself(self, service, receiver):
        client = service.client
        slow = [client.submit(webhook=receiver.url("/slow")) for _ in range(2)]
        for job in slow:
            settled(client, job)
        receiver.slow_seconds = 6  # Now that it is known to be slow, so that a busy machine changes no count.
        slow += [client.submit(webhook=receiver.url("/slow")) for _ in range(10)]
        for job in slow:
            client.ended(job)
        assert settled(client, client.submit(webhook=receiver.url()))["status"] == "delivered"
        assert sum(len(receiver.about(job)) for job in slow) <= 6
        receiver.slow_seconds = 0
        assert {settled(client, job)["attempts"] for job in slow} == {1}

    def test_a_payload_cannot_choose_the_code_that_runs(self, service, tmp_path):
        queue = rq.Queue(layout.WEBHOOK_QUEUE, service.redis, serializer="json")
        job = queue.enqueue("os.mkdir", str(tmp_path / "ran"), on_failure=rq.Callback("os._exit"))
        eventually(lambda: job.get_status() == "failed")
        assert not (tmp_path / "ran").exists() and "_exit" not in job.latest_result().exc_string

    def test_it_stops_without_being_killed(self, service):
        service.webhooks.terminate()
        assert service.webhooks.wait(STOP_SECONDS - 5) == 0
