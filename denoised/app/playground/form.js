// The request form, shaped by the chosen model's card.

const form = document.getElementById("request");
const field = (name) => form.elements[name];
const TEXT_FIELDS = ["model", "label", "sampler"];
const NUMBER_FIELDS = ["n", "seed", "steps", "guidance", "eta", "strength", "resample"];
let cards = [];
let loaded = {}; // The request last put into the form, whose pins have no fields.

export const card = () => cards.find((card) => card.name === field("model").value);

function offer(name, values, blank) {
  const kept = field(name).value;
  const options = values.map((value) => new Option(value, value));
  field(name).replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
  if (values.includes(kept)) field(name).value = kept;
}

export function setCards(served) {
  cards = served;
  offer("model", [...new Set(cards.map((card) => card.name))]);
  refresh();
}

export function refresh() {
  const { width, height, channels, classes, unsafe_samplers, defaults, workers } = card();
  const steps = { ...unsafe_samplers, ...card().steps };
  const samplers = [...card().samplers, ...(loaded.sampler in unsafe_samplers ? [loaded.sampler] : [])];
  const editing = !document.getElementById("editor").hidden;
  const usual = editing ? defaults.general_sampler : defaults.sampler;
  offer("label", classes, "each in turn");
  offer("sampler", samplers.filter((name) => !editing || name !== "fitted"), "best");
  field("steps").placeholder = steps[field("sampler").value || usual].default;
  field("guidance").placeholder = defaults.guidance ?? "";
  document.getElementById("label-field").hidden = !classes.length;
  document.getElementById("guidance-field").hidden = defaults.guidance === null;
  document.getElementById("eta-field").hidden = field("sampler").value !== "ddim";
  document.getElementById("about").textContent =
    `${width}×${height} ${channels === 1 ? "grey" : "colour"} · ${workers} worker${workers === 1 ? "" : "s"}`;
}

export function read() {
  const given = [...TEXT_FIELDS, ...NUMBER_FIELDS].map(field).filter((input) => input.value && !input.closest("[hidden]"));
  const fields = Object.fromEntries(given.map(({ name, value }) => [name, TEXT_FIELDS.includes(name) ? value : Number(value)]));
  const drawsItAgain = fields.model === loaded.model && fields.seed === loaded.seed && isServed(loaded);
  const { fingerprint, table, label_pin } = loaded;
  const pins = Object.entries({ fingerprint, table, label_pin }).filter(([, value]) => value && drawsItAgain);
  return { ...fields, ...Object.fromEntries(pins) };
}

// Whether the chosen model still has the weights and the table that a request names.
export function isServed({ fingerprint, table }) {
  const { fingerprint: current, earlier_fingerprints, tables } = card();
  return [current, ...earlier_fingerprints].includes(fingerprint) && (!table || tables.some(({ id }) => id === table));
}

export function write(request) {
  if (!cards.some((card) => card.name === request.model)) {
    throw new Error(`That was drawn by the model “${request.model}”, which is not served here.`);
  }
  loaded = request;
  field("model").value = request.model;
  refresh();
  for (const name of [...TEXT_FIELDS, ...NUMBER_FIELDS]) field(name).value = request[name] ?? "";
  refresh();
}

export function useSeed(seed) {
  field("seed").value = seed;
  field("seed").focus();
}
