// Wires the page together, and follows one job at a time.

import * as api from "./api.js";
import * as editor from "./editor.js";
import * as form from "./form.js";
import * as gallery from "./gallery.js";
import { requestOf } from "./provenance.js";

const element = (id) => document.getElementById(id);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
const say = (text) => { element("status").textContent = text; };
let job = null;
let events = null;

const reportingErrors = (action) => async (...args) => {
  element("error").hidden = true;
  try {
    await action(...args);
  } catch (error) {
    showError(error.message);
  }
};

function showError(message) {
  Object.assign(element("error"), { textContent: message, hidden: false }).scrollIntoView({ block: "nearest" });
}

function describe({ status, request, progress, queue_position, eta_seconds, created_at, finished_at }) {
  const left = eta_seconds === null ? "" : `, about ${Math.ceil(eta_seconds)} s left`;
  const seconds = ((new Date(finished_at) - new Date(created_at)) / 1000).toFixed(1);
  return {
    queued: `Number ${queue_position} in the queue${left}`,
    running: `Denoising: ${Math.floor(100 * progress.fraction)}%${left}`,
    succeeded: `Done in ${seconds} s, with ${request.steps} steps of ${request.sampler}`,
    failed: "Failed",
    canceled: "Cancelled",
  }[status];
}

function show(latest) {
  job = latest;
  say(describe(job));
  element("progress").value = job.progress.fraction;
  element("cancel").hidden = Boolean(job.finished_at);
  Object.assign(element("download-all"), { href: job.urls.zip, hidden: !job.finished_at || !job.images.length });
  gallery.show(job, form.card(), form.useSeed);
  if (job.error) showError(`The job failed: ${job.error}`);
  if (job.finished_at) events?.close();
}

async function follow(first) {
  events?.close();
  sessionStorage.setItem("job", first.urls.job);
  const mine = (events = new EventSource(first.urls.events));
  mine.onmessage = (event) => show(JSON.parse(event.data));
  mine.onerror = async () => {
    say("Reconnecting…");
    if (mine.readyState !== EventSource.CLOSED) return; // The browser retries, except after an error status.
    await pause(1);
    if (events === mine) reportingErrors(resume)();
  };
  show(first);
  while (mine.readyState !== EventSource.CLOSED) {
    if (job.status === "running" && !document.hidden) await gallery.showPreview(job).catch(() => {});
    await pause(0.15);
  }
}

async function resume() {
  while (sessionStorage.getItem("job")) {
    try {
      return void follow(await api.call(sessionStorage.getItem("job")));
    } catch (error) {
      if (error.status === 404) {
        sessionStorage.removeItem("job");
        element("cancel").hidden = true;
        return say("The last job is no longer kept.");
      }
      await pause(1);
    }
  }
}

async function start() {
  await loadModels();
  resume();
  if (sessionStorage.getItem("fields")) form.write(JSON.parse(sessionStorage.getItem("fields")));
}

async function loadModels() {
  for (;;) {
    const { models } = await api.call("v1/models");
    if (models.length) return form.setCards(models);
    say("Waiting for a worker to load its model…");
    await pause(2);
  }
}

const cancel = () => api.call(`v1/jobs/${job.id}/cancel`, { method: "POST" });

async function generate() {
  if (!form.card()) await loadModels();
  const fields = form.read();
  const next = await api.submit(fields, await editor.files());
  if (job && !job.finished_at) cancel().catch(() => {}); // Nothing would show it any more.
  sessionStorage.setItem("fields", JSON.stringify(fields));
  follow(next);
  element("bar").scrollIntoView({ block: "nearest" });
}

async function copyCurl() {
  const files = await editor.files();
  const fields = form.read();
  const unchanged = job && JSON.stringify(fields) === sessionStorage.getItem("fields");
  const command = api.asCurl(unchanged ? { ...fields, seed: job.request.seed } : fields, files);
  Object.assign(element("curl"), { textContent: command, hidden: false });
  if (files.mask) Object.assign(document.createElement("a"), { href: URL.createObjectURL(files.mask), download: "mask.png" }).click();
  const copied = await navigator.clipboard?.writeText(command).then(() => true, () => false);
  say((copied ? "Copied." : "Copy the command below.") + (files.mask ? " It needs the mask.png just downloaded." : ""));
}

async function edit(file) {
  await editor.open(file, form.card());
  form.refresh();
}

function loadSettings(request) {
  if (!request) throw new Error("That file does not say how it was made: it is not a PNG from this service.");
  const wasEdit = "strength" in request;
  if (!wasEdit) editor.close();
  form.write(request);
  const changed = !form.isServed(request);
  say(`Settings loaded.${wasEdit ? " It was an edit, so choose its source picture too." : ""}${changed ? " The model has changed since." : ""}`);
}

function onFile(buttonId, inputId, use) {
  const input = element(inputId);
  element(buttonId).onclick = () => input.click();
  input.onchange = reportingErrors(async () => {
    const [file] = input.files;
    input.value = "";
    if (file) await use(file);
  });
}

onFile("choose-picture", "picture-file", edit);
onFile("choose-png", "png-file", async (file) => loadSettings(await requestOf(file)));
document.ondragover = (event) => event.preventDefault();
document.ondrop = reportingErrors(async (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  const request = file && (await requestOf(file));
  if (request) loadSettings(request);
  else if (file) await edit(file);
});
element("request").onsubmit = reportingErrors((event) => (event.preventDefault(), generate()));
element("request").elements.sampler.onchange = form.refresh;
element("request").elements.model.onchange = () => (form.refresh(), editor.fit(form.card()));
element("remove-picture").onclick = () => (editor.close(), form.refresh());
element("cancel").onclick = reportingErrors(cancel);
element("copy-curl").onclick = reportingErrors(copyCurl);

reportingErrors(start)();
