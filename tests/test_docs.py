"""What the docs show is run, and the OpenAPI document is held to."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

from denoised.settings import Settings
from tests.deployment import ROOT, Client, eventually, free_port
from tests.pictures import file_of, quarters


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_api_examples(client, tmp_path):
    for name in ("photo.jpg", "mask.png"):
        (tmp_path / name).write_bytes(file_of(quarters().convert("L")))
    for language, runner in {
        "sh": ["bash", "-eo", "pipefail", "-c"],
        "python": [sys.executable, "-c"],
    }.items():
        for block in blocks("api.md", language):
            code = block.replace("localhost:8000", f"localhost:{client.base_url.port}")
            subprocess.run([*runner, code], cwd=tmp_path, check=True, capture_output=True)
    for name in ("grid.png", "edited.png", "7.png", "10.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_schemas_keep_their_published_names(client):
    assert {"Job", "Order", "Card", "Page"} <= client.get("/openapi.json").json()["components"]["schemas"].keys()


def test_the_nginx_configuration(shared, tmp_path):
    api, port = shared.start_api(api_keys="key", root_path="/diffusion/", default_model="tiny"), free_port()
    [site] = blocks("deployment.md", "nginx")
    site = site.replace("127.0.0.1:8000", f"127.0.0.1:{api.port}").replace("listen 80", f"listen 127.0.0.1:{port}")
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    whole = f"daemon off; master_process off; pid pid; events {{}} http {{ {folders} {site} }}"
    (tmp_path / "nginx.conf").write_text(whole.replace("/var/log/nginx", str(tmp_path)))
    shared.spawn(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    client = Client(f"http://127.0.0.1:{port}", "key")
    eventually(lambda: client.get("/diffusion/readyz").is_success)

    running, waiting = (client.post("/diffusion/v1/generate", json={"n": 64, "sampler": "ddpm"}).json() for _ in "ab")
    with client.stream("GET", waiting["urls"]["events"]) as events:
        lines = events.iter_lines()
        assert '"queued"' in next(lines)
        api.client.delete(f"/v1/jobs/{running['id']}", headers={"Authorization": "Bearer key"})
        assert any('"running"' in line for line in lines)
    assert client.get(waiting["urls"]["preview"]).is_success
    assert client.delete(waiting["urls"]["job"]).status_code == 204
    upload = {"files": {"image": file_of(quarters(1200), "BMP")}, "headers": {"Accept": "image/png"}}
    assert client.post("/diffusion/v1/edit", **upload).is_success
    assert client.get("/diffusion/playground/main.js").is_success
    assert "/diffusion/openapi.json" in client.get("/diffusion/docs").text
    log = (tmp_path / "denoised.log").read_text()
    assert "preview.png" in log and "token" not in log


def test_every_setting_is_documented_and_theory_points_to_real_functions():
    page = (ROOT / "docs/deployment.md").read_text()
    assert [name for name in Settings.model_fields if f"`DENOISED_{name.upper()}`" not in page] == []
    pointers = re.findall(r"\[`([\w.]+)`\]\(\.\./(denoised/[\w/]+)\.py\)", (ROOT / "docs/theory.md").read_text())
    assert len(pointers) > 10
    for name, path in pointers:
        owner = importlib.import_module(path.replace("/", "."))
        for part in name.split("."):
            owner = getattr(owner, part)


def test_schemathesis_finds_no_server_error_and_no_mismatch(deployment, tiny, tmp_path):
    deployment.start_worker(tiny, rig=["--trivial", "--batch", 256])
    url = str(deployment.start_api(api_keys="key").client.base_url).rstrip("/")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{url}/openapi.json",
        "--checks",
        checks,
    ]
    command += ["--header", "Authorization: Bearer key", "--max-examples", "15", "--seed", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[-5000:]
