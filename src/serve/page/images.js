// A message names its images by id. They are kept in IndexedDB, since a few would fill localStorage.

const STORE = "images";
/** No model looks closer, and every turn sends the whole chat again. */
const LONGEST_SIDE = 2048;
const QUALITY = 0.92;

/** Those of this visit, so that the page also works where storage is forbidden. */
const fresh = new Map();
let database;

export class MissingImage extends Error {}

function finished(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function connect() {
  const request = indexedDB.open("pudu");
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return finished(request);
}

async function withStore(mode, ask) {
  database ??= connect();
  const transaction = (await database).transaction(STORE, mode);
  const request = ask(transaction.objectStore(STORE));
  // A full disk shows only when the transaction ends.
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Makes an upright JPEG of any file that the browser can show, and gives its id. */
export async function take(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  const id = Math.random().toString(36).slice(2);
  fresh.set(id, canvas.toDataURL("image/jpeg", QUALITY));
  return id;
}

export async function dataUrl(id) {
  const url = fresh.get(id) ?? (await withStore("readonly", (store) => store.get(id)).catch(() => null));
  if (!url) throw new MissingImage("The browser no longer has an image of this chat.");
  return url;
}

export function save(id) {
  return withStore("readwrite", (store) => store.put(fresh.get(id), id));
}

export function forget(id) {
  fresh.delete(id);
  return withStore("readwrite", (store) => store.delete(id));
}
