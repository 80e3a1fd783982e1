"""docker-compose.yml as compose reads it. `check_images` runs its services."""

import pytest

from tests import compose

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def services():
    return compose.services(DENOISED_API_KEYS="key", TORCH_INDEX_URL="https://example.org/cpu")


def test_it_needs_a_key_and_keeps_redis_private(services):
    assert "set DENOISED_API_KEYS" in compose.configuration().stderr
    assert [name for name, service in services.items() if "ports" in service] == ["api"]


def test_an_accounts_file_can_stand_in_for_keys():
    api = compose.services(DENOISED_ACCOUNTS_FILE="/config/accounts.toml")["api"]
    assert api["environment"]["DENOISED_ACCOUNTS_FILE"] == "/config/accounts.toml"
    assert "/config" in [volume["target"] for volume in api["volumes"]]


def test_the_api_and_the_workers_share_the_results(services):
    for name in ("api", "worker", "worker-cpu"):
        assert services[name]["environment"]["DENOISED_RESULTS_URL"] == "file:///results"
        assert ("results", "/results") in [(volume["source"], volume["target"]) for volume in services[name]["volumes"]]


def test_lasting_services_are_watched_and_restarted(services):
    for name in services.keys() - {"doctor"}:
        assert "stop_grace_period" in services[name] and ("healthcheck" in services[name] or name == "webhooks")
        assert services[name]["restart"] == "unless-stopped"


def test_the_workers_differ_only_in_their_device(services):
    gpu, cpu = services["worker"], services["worker-cpu"]
    assert all(gpu[key] == cpu[key] for key in ("build", "command", "volumes", "healthcheck"))
    assert gpu["environment"] == cpu["environment"] | {"DENOISED_DEVICE": "cuda"}
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["count"] in ("all", -1)
    assert "deploy" not in cpu


def test_the_gpu_worker_starts_only_after_one_successful_check_of_its_host(services):
    doctor, worker = services["doctor"], services["worker"]
    assert worker["depends_on"]["doctor"]["condition"] == "service_completed_successfully"
    assert (doctor["command"], doctor["restart"]) == (["denoised", "doctor", "--no-model"], "no")
    assert all(doctor[key] == worker[key] for key in ("build", "deploy", "environment", "volumes"))
    assert list(services["worker-cpu"]["depends_on"]) == ["redis"]


def test_the_index_of_torch_reaches_the_build(services):
    assert services["worker"]["build"]["args"] == {"TORCH_INDEX_URL": "https://example.org/cpu"}


def test_thousands_of_clients_can_wait(services):
    assert all(services[name]["ulimits"]["nofile"]["soft"] >= 10_000 for name in ("api", "redis"))
