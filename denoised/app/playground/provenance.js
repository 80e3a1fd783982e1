// The request that a PNG from this service carries in its text chunk.

const SIGNATURE_BYTES = 8;
const PREFIX = "tEXtdenoised\0";

export async function requestOf(file) {
  const bytes = await file.slice(0, 2 ** 16).arrayBuffer();
  const text = new TextDecoder("latin1").decode(bytes);
  if (!text.startsWith("PNG", 1)) return null;
  for (let at = SIGNATURE_BYTES; at + 8 <= bytes.byteLength;) {
    const length = new DataView(bytes).getUint32(at);
    if (text.startsWith(PREFIX, at + 4)) return JSON.parse(text.slice(at + 4 + PREFIX.length, at + 8 + length)).request;
    at += length + 12;
  }
  return null;
}
