// Talking to the service. Paths are relative, so the page works under any prefix.

export const hasKey = () => sessionStorage.getItem("key") !== null;

function askForKey() {
  const dialog = document.getElementById("key-dialog");
  const field = document.getElementById("key");
  document.getElementById("key-reason").textContent =
    hasKey() ? "That key was not accepted. API key" : "This service needs an API key";
  field.value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => dialog.addEventListener("close", () => {
    if (!field.value.trim()) return reject(new Error("This service needs an API key. Press Generate to enter it."));
    sessionStorage.setItem("key", field.value.trim());
    resolve();
  }, { once: true }));
}

export async function call(path, options = {}) {
  // A header holds bytes, so a key is sent as its UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The service cannot be reached. Check that it is running, and try again.");
  });
  if (response.status === 401) return askForKey().then(() => call(path, options));
  const body = await response.json().catch(() => ({}));
  if (!response.ok) {
    const message = body.detail ?? `The service answered ${response.status}.`;
    throw Object.assign(new Error(message), { status: response.status });
  }
  return body;
}

export function submit(fields, files) {
  if (!files.image) return call("v1/generate", { method: "POST", body: JSON.stringify(fields) });
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, ...files })) body.append(name, value);
  return call("v1/edit", { method: "POST", body });
}

export function asCurl(fields, files) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl", "--fail-with-body", quoted(new URL(files.image ? "v1/edit" : "v1/generate", document.baseURI).href)];
  if (hasKey()) words.push('-H "Authorization: Bearer $DENOISED_API_KEY"');
  words.push("-H 'Accept: image/png'");
  for (const [name, file] of Object.entries(files)) words.push("-F", quoted(`${name}=@${JSON.stringify(file.name)}`));
  if (files.image) {
    for (const [name, value] of Object.entries(fields)) words.push("--form-string", quoted(`${name}=${value}`));
  } else {
    words.push("-d", quoted(JSON.stringify(fields)));
  }
  return [...words, "-o picture.png"].join(" ");
}
