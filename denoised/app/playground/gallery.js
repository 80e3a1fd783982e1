// A job's pictures: noise, then the network's estimates, then the results.

const gallery = document.getElementById("gallery");
let shownId = null;
let previewUrl = null;

function noise(width, height) {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const pixels = new ImageData(width, height);
  pixels.data.set(pixels.data.map((_, i) => (i % 4 === 3 ? 255 : 255 * Math.random())));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas.toDataURL();
}

function layOut(job, { width, height }, onSeed) {
  const placeholder = `url(${noise(width, height)}) 0 0 / 100%`;
  gallery.style.setProperty("--shape", `${width} / ${height}`);
  gallery.replaceChildren(...job.seeds.map((seed) => {
    const tile = document.getElementById("tile").content.firstElementChild.cloneNode(true);
    tile.querySelector(".picture").style.background = placeholder;
    Object.assign(tile.querySelector(".seed"), { textContent: `seed ${seed}`, title: "Use this seed", onclick: () => onSeed(seed) });
    return tile;
  }));
  shownId = job.id;
}

export function show(job, card, onSeed) {
  if (job.id !== shownId) layOut(job, card, onSeed);
  for (const { index, seed, url } of job.images) {
    const tile = gallery.children[index];
    const picture = tile.querySelector("img");
    if (!picture.hidden) continue;
    Object.assign(picture, { src: url, alt: `The picture of seed ${seed}`, hidden: false });
    Object.assign(tile.querySelector(".save"), { href: url, download: `${seed}.png`, ariaLabel: `Save seed ${seed}`, hidden: false });
  }
}

export async function showPreview(job) {
  const response = await fetch(job.urls.preview);
  if (!response.ok) return;
  const sheet = new Image();
  sheet.src = URL.createObjectURL(await response.blob());
  await sheet.decode();
  if (job.id !== shownId) return URL.revokeObjectURL(sheet.src);
  const columns = job.grid_columns;
  const rows = Math.ceil(job.request.n / columns);
  const percent = (place, places) => `${(100 * place) / Math.max(places - 1, 1)}%`;
  gallery.querySelectorAll(".picture").forEach((picture, index) => {
    const position = `${percent(index % columns, columns)} ${percent(Math.floor(index / columns), rows)}`;
    picture.style.background = `url(${sheet.src}) ${position} / ${100 * columns}% ${100 * rows}%`;
  });
  URL.revokeObjectURL(previewUrl);
  previewUrl = sheet.src;
}
