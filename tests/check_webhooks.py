"""A delivery outlasts the death of its worker. RQ takes over a minute to notice one. Run by `make slow-checks`."""

import psutil

from tests.deployment import DENOISED, Client, Deployment, environment, eventually, free_port, kill_with_children
from tests.servers import WEBHOOK_SECRET, Receiver


def test_serve_delivers_after_being_killed_in_mid_delivery(tmp_path, tiny):
    port = free_port()
    command = [*DENOISED, "serve", "--model", tiny, "--port", port, "--data-dir", tmp_path / "data"]
    client = Client(f"http://127.0.0.1:{port}")
    with Deployment(tmp_path) as deployment, Receiver(slow_seconds=8) as receiver:
        variables = environment(webhook_hosts=receiver.host, webhook_secret=WEBHOOK_SECRET)
        first = deployment.spawn(command, variables)
        deployment.await_log(first, "is ready")
        job = client.submit(webhook=receiver.url("/slow"))
        eventually(lambda: receiver.about(job))
        kill_with_children(first)

        receiver.slow_seconds = 0
        second = deployment.spawn(command, variables)
        client.when(job, lambda job: job["webhook"]["status"] == "delivered", seconds=240)
        assert len({request["id"] for request in receiver.about(job)}) == 1 < len(receiver.about(job))
        processes = psutil.Process(second.pid).children(recursive=True)
        second.terminate()
        assert second.wait(40) == 0
        assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)
