// What comes with a question: `pictures`, as data URLs, and other `files`, as `{ kind, name, blob }`.
// A kind is picture, video, recording or document.

import { element } from "./dom.js";

// Every request carries all of a chat's pictures, so a camera's photograph is scaled down.
const MAX_PICTURE_BYTES = 2 ** 19;
const MAX_PICTURE_EDGE = 1536;
// The most that the server takes: in base64 within a chat, and in a form to transcribe.
const MAX_FILE_MIB = 23;
const MAX_RECORDING_MIB = 64;

export const kindsIn = ({ pictures, files }) => [...pictures.map(() => "picture"), ...files.map(({ kind }) => kind)];

/** Any kind may do, while the model is unknown. */
export const canRead = (model, kind) => model?.reads?.includes(kind) ?? true;

/** Gives `{ pictures, files }` with that one in it, or throws what to tell the person. */
export async function readAttachment(file, model) {
  const { name, size, type } = file;
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (bitmap) return { pictures: [scaledDown(bitmap)], files: [] };
  const most = model?.transcribes ? MAX_RECORDING_MIB : MAX_FILE_MIB;
  if (size > most * 2 ** 20) throw new Error(`${name} is larger than ${most} MiB. Send a part of it.`);
  // A copy, since the file on the disk may change.
  const bytes = new Uint8Array(await file.arrayBuffer());
  const kind = isDocument(bytes) ? "document" : { audio: "recording", video: model?.transcribes ? "recording" : "video" }[type.split("/")[0]];
  if (!kind) throw new Error(`${name} is not a picture that this browser can read, nor a video, a recording, a PDF or text.`);
  return { pictures: [], files: [{ kind, name, blob: new Blob([bytes]) }] };
}

function isDocument(bytes) {
  if (String.fromCharCode(...bytes.subarray(0, 5)) === "%PDF-") return true;
  try {
    return !new TextDecoder("utf-8", { fatal: true }).decode(bytes).includes("\0");
  } catch {
    return false;
  }
}

function scaledDown(bitmap) {
  const scale = Math.min(1, MAX_PICTURE_EDGE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((edge) => Math.ceil(edge * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  const exact = canvas.toDataURL("image/png");
  return exact.length <= MAX_PICTURE_BYTES ? exact : canvas.toDataURL("image/jpeg", 0.9);
}

/** Those that the model can read, as the parts of a chat's message. */
export async function attachedParts({ pictures, files }, model) {
  const images = canRead(model, "picture") ? pictures.map((url) => ({ type: "image_url", image_url: { url } })) : [];
  return [...images, ...(await Promise.all(files.filter(({ kind }) => canRead(model, kind)).map(filePart)))];
}

async function filePart({ kind, name, blob }) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`This browser no longer has ${name}. Attach it again in a new chat.`));
    reader.readAsDataURL(blob);
  });
  if (kind === "document") return { type: "file", file: { filename: name, file_data: url } };
  const type = kind === "video" ? "video_url" : "audio_url";
  return { type, [type]: { url } };
}

export const thumbnail = (url) => element("img", { src: url, alt: "Attached picture" });
export const fileLabel = ({ kind, name }) => element("span", { className: "file" }, element("small", {}, kind), element("bdi", {}, name));
