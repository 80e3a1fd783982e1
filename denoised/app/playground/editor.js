// The picture to edit, as the model will see it, and the mask painted over it.

const editor = document.getElementById("editor");
const source = document.getElementById("source");
const mask = document.getElementById("mask");
const BRUSH = 0.16; // Of the picture's width.
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let file = null;
let bitmap = null;
let model = null; // Its card.
let painted = false;
let cursor = { x: 0.5, y: 0.5 };

export async function open(picture, card) {
  // The service reads some formats that browsers do not, such as TIFF; those get a blank easel.
  [file, bitmap] = [picture, await createImageBitmap(picture).catch(() => null)];
  editor.hidden = false;
  fit(card);
}

export function fit(card) {
  const { width, height } = (model = card);
  for (const canvas of [source, mask]) Object.assign(canvas, { width, height });
  const pen = source.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, width, height);
  setPainted(false);
  if (!bitmap) return;
  const scale = Math.max(width / bitmap.width, height / bitmap.height);
  const [across, down] = [bitmap.width * scale, bitmap.height * scale];
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, (width - across) / 2, (height - down) / 2, across, down);
}

export function close() {
  file = bitmap = null;
  editor.hidden = true;
}

export async function files() {
  if (!file || !painted) return file ? { image: file } : {};
  const opaque = new OffscreenCanvas(mask.width, mask.height);
  const pen = opaque.getContext("2d");
  pen.fillRect(0, 0, mask.width, mask.height);
  pen.drawImage(mask, 0, 0);
  return { image: file, mask: new File([await opaque.convertToBlob()], "mask.png") };
}

function setPainted(value) {
  painted = value;
  editor.querySelector("[name=strength]").placeholder = painted ? model.defaults.masked_strength : model.defaults.strength;
}

function moveTo(place, paints, from = cursor) {
  cursor = place;
  Object.assign(document.getElementById("brush").style, { left: `${100 * place.x}%`, top: `${100 * place.y}%` });
  if (!paints) return;
  const pen = Object.assign(mask.getContext("2d"), { strokeStyle: "white", lineCap: "round", lineWidth: BRUSH * mask.width });
  pen.beginPath();
  pen.moveTo(from.x * mask.width, from.y * mask.height);
  pen.lineTo(place.x * mask.width + 0.01, place.y * mask.height); // A line of no length would leave no dot.
  pen.stroke();
  setPainted(true);
}

const placeOf = (event) => ({ x: event.offsetX / mask.clientWidth, y: event.offsetY / mask.clientHeight });
const within = (share) => Math.min(Math.max(share, 0), 1);

mask.onpointerdown = (event) => {
  mask.setPointerCapture(event.pointerId);
  moveTo(placeOf(event), true, placeOf(event));
};
mask.onpointermove = (event) => mask.hasPointerCapture(event.pointerId) && moveTo(placeOf(event), true);
mask.onkeydown = (event) => {
  const [right, down] = ARROWS[event.key] ?? [0, 0];
  if (!right && !down && event.key !== " ") return;
  event.preventDefault();
  moveTo({ x: within(cursor.x + right / 16), y: within(cursor.y + down / 16) }, event.key === " " || event.shiftKey);
};
document.getElementById("clear-mask").onclick = () => fit(model);
moveTo(cursor, false);
