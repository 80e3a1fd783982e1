"""The playground, in a real browser."""

import shutil
import subprocess
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.pictures import file_of, pixels, quarters

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, client):
    with browser.new_context(
        base_url=str(client.base_url), permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: "127.0.0.1" in request.url or faults.append(request.url))
        page.goto("/")
        expect(page.get_by_label("Model")).to_have_value("tiny")
        yield page
        assert not faults


def fill(page, **fields):
    for label, value in fields.items():
        field = page.locator(f"[name={label}]")
        (field.select_option if label in ("model", "sampler", "label") else field.fill)(str(value))


def generate(page, **fields):
    fill(page, **fields)
    with page.expect_response(lambda response: response.request.method == "POST"):
        page.get_by_label("Count").press("Enter")


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).click()
    return started.value.path()


def test_generating_downloading_and_getting_settings_back(page, client, tmp_path):
    generate(page, model="pets", label="<b>dog", n=3, seed=5, sampler="ddim", steps=10)
    expect(page.get_by_role("status")).to_contain_text("Done")
    expected = client.draw(model="pets", label="<b>dog", n=3, seed=5, sampler="ddim", steps=10)
    assert download(page, "Save seed 6").read_bytes() == expected[1]
    assert zipfile.ZipFile(download(page, "Download all")).read("7.png") == expected[2]
    assert page.locator("b").count() == 0

    page.get_by_role("button", name="seed 7").click()
    fill(page, n=1)
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    subprocess.run(page.evaluate("navigator.clipboard.readText()"), shell=True, cwd=tmp_path, check=True)
    assert (tmp_path / "picture.png").read_bytes() == expected[2]

    fill(page, model="tiny", steps=3)
    drop = "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a')); return d }"
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(drop, list(expected[0]))})
    for name, value in {"model": "pets", "label": "<b>dog", "seed": "5", "steps": "10"}.items():
        expect(page.locator(f"[name={name}]")).to_have_value(value)


def test_loaded_settings_draw_a_picture_of_an_earlier_fingerprint_again(page, client):
    [earlier] = client.get("/v1/models").json()["models"][0]["earlier_fingerprints"]
    [picture] = client.draw(fingerprint=earlier, sampler="dpmpp-sde", seed=9)
    page.set_input_files("#png-file", {"name": "9.png", "mimeType": "image/png", "buffer": picture})
    expect(page.get_by_role("status")).to_have_text("Settings loaded.")
    generate(page)
    assert download(page, "Save seed 9").read_bytes() == picture


def test_watching_reloading_and_cancelling_on_a_phone(page, client):
    page.set_viewport_size({"width": 360, "height": 700})
    ahead = client.running(client.submit(n=64, sampler="ddpm"))
    generate(page, n=64, sampler="ddpm")
    expect(page.get_by_role("status")).to_contain_text("Number 1 in the queue")
    client.delete(f"/v1/jobs/{ahead['id']}")
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("Denoising")
    expect(page.locator(".picture[style*=blob]")).to_have_count(64)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name="Cancel").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Cancelled")
    generate(page, steps=5000)
    expect(page.get_by_role("alert")).to_contain_text("must be from 1 to 1000")


def test_painting_a_mask_by_pointer_and_keyboard(page):
    upload = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(quarters(8))}
    page.set_input_files("#picture-file", upload)
    mask = page.get_by_role("application", name="Mask")
    width = mask.bounding_box()["width"]
    mask.click(position={"x": width / 16, "y": width / 16})
    for key in ["ArrowDown"] * 14 + ["Space"]:
        mask.press(key)
    generate(page, n=1, seed=1, steps=3)
    changed = (pixels(download(page, "Save seed 1").read_bytes()) != pixels(upload["buffer"])).any(axis=2)
    assert changed[0, 0] and changed[7, 0] and changed.sum() == 2


def test_a_key_is_asked_for_and_a_listed_origin_works(page, shared):
    origin = page.url.rstrip("/")
    keyed = str(shared.start_api(api_keys="open-sesame", cors_origins=origin).client.base_url).rstrip("/")
    page.goto("/healthz")
    draw = """async base => {
        const options = {method: 'POST', headers: {Authorization: 'Bearer open-sesame'}};
        const job = await (await fetch(base + '/v1/generate', options)).json();
        const events = new EventSource(base + job.urls.events);
        const done = await new Promise(go => events.onmessage = e => e.lastEventId === 'end' && go(JSON.parse(e.data)));
        const picture = Object.assign(new Image(), {src: base + done.images[0].url});
        await picture.decode();
        return picture.width;
    }"""
    assert page.evaluate(draw, keyed) == 8

    page.goto(keyed)
    for key, prompt in [("wrong", "needs an API key"), ("open-sesame", "not accepted")]:
        page.get_by_label(prompt).fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#about")).to_contain_text("worker")
    generate(page, n=1, seed=2)
    assert download(page, "Save seed 2").read_bytes().startswith(b"\x89PNG")
