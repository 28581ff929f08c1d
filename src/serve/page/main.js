// The page's state, and what its controls do.

import { describeModel, Refusal, streamAnswer } from "./client.js";
import * as images from "./images.js";
import { element } from "./markdown.js";
import * as storage from "./storage.js";
import { answerView, button, imageView, userView } from "./view.js";

/** Drawing more often would take the phone's cores from the model. */
const REDRAW_MS = 100;
/** A reader who is further than this from the end is not pulled along. */
const FOLLOW_PIXELS = 60;

const byId = (id) => document.getElementById(id);
const messages = byId("messages");
const draft = byId("draft");
const settingsForm = byId("settings").querySelector("form");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

const settings = storage.loadSettings();
let chat;
/** Aborts the answer that is coming, if one is. */
let answering = null;
/** The ids of the images that go with the next message. */
let attached = [];

function complain(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

function report(error) {
  const isKnown = error instanceof Refusal || error instanceof images.MissingImage;
  complain(isKnown ? error.message : `The server cannot be reached: ${error.message}`);
  if (error.code === "invalid_api_key") openSettings();
}

async function keep(save, value) {
  try {
    await save(value);
  } catch (error) {
    complain(`The browser did not keep this: ${error.message}`);
  }
}

function open(id) {
  answering?.abort();
  const fresh = { id: Math.random().toString(36).slice(2), system: settings.system, messages: [] };
  chat = storage.loadChat(id) ?? fresh;
  history.replaceState(null, "", `#${chat.id}`);
  complain("");
  draw();
}

/** Returns the function that updates the last answer. */
function draw() {
  const view = (message) => (message.role === "user" ? { article: userView(message) } : answerView(message, retry));
  const views = chat.messages.map(view);
  messages.replaceChildren(...views.map(({ article }) => article));
  messages.scrollTop = messages.scrollHeight;
  return views.at(-1)?.update;
}

function setDraft(text) {
  draft.value = text;
  fitDraft();
}

function setAttached(ids) {
  attached = ids;
  const thumbnail = (id) =>
    button("", imageView(id, "thumbnail", "Remove this image"), () => {
      setAttached(attached.filter((other) => other !== id));
      keep(images.forget, id);
    });
  byId("attached").replaceChildren(...ids.map(thumbnail));
}

/** The message waits for them. */
async function attach(files) {
  complain("");
  byId("send").disabled = true;
  for (const file of files) {
    try {
      const id = await images.take(file);
      setAttached([...attached, id]);
    } catch {
      complain(`This browser cannot read ${file.name} as an image.`);
    }
  }
  byId("send").disabled = false;
}

function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight + 2}px`;
}

function setAnswering(controller) {
  answering = controller;
  messages.classList.toggle("busy", Boolean(controller));
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function turnFor({ role, content, thought, images: ids = [] }) {
  const urls = await Promise.all(ids.map(images.dataUrl));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  if (content) parts.push({ type: "text", text: content });
  return { role, content: ids.length > 0 ? parts : content, reasoning_content: thought || null };
}

async function requestFor(turns) {
  const system = chat.system ? [{ role: "system", content: chat.system }] : [];
  const sent = await Promise.all(turns.map(turnFor));
  const variables = settings.thinking ? { enable_thinking: settings.thinking === "on" } : {};
  return { messages: [...system, ...sent], chat_template_kwargs: variables };
}

async function receive(chunks, message, changed) {
  let firstTime;
  let laterPieces = 0;
  for await (const { choices, timings } of chunks) {
    const { delta, finish_reason } = choices[0];
    if (delta.content || delta.reasoning_content) {
      message.content += delta.content ?? "";
      message.thought += delta.reasoning_content ?? "";
      if (firstTime) laterPieces += 1;
      firstTime ??= performance.now();
      message.rate = (1000 * laterPieces) / Math.max(performance.now() - firstTime, 1);
    }
    message.rate = timings?.predicted_per_second ?? message.rate;
    message.note = finish_reason === "length" ? "cut off at the limit" : "";
    changed();
  }
}

/** Has the chat go on from `turns`. If no answer comes, the chat stays as it was, and the result is false. */
async function answer(turns) {
  const own = chat;
  const before = own.messages;
  const message = { role: "assistant", content: "", thought: "", note: "waiting" };
  own.messages = [...turns, message];
  complain("");
  setAnswering(new AbortController());
  const update = draw();
  let timer;
  const redraw = () => {
    timer = null;
    const follows = messages.scrollHeight - messages.scrollTop - messages.clientHeight < FOLLOW_PIXELS;
    update();
    if (follows) messages.scrollTop = messages.scrollHeight;
  };
  try {
    await receive(streamAnswer(await requestFor(turns), settings.key, answering.signal), message, () => {
      timer ??= setTimeout(redraw, REDRAW_MS);
    });
  } catch (error) {
    message.note = answering.signal.aborted ? "stopped" : "broken off";
    if (!answering.signal.aborted) report(error);
    if (!message.content && !message.thought) own.messages = before;
  }
  clearTimeout(timer);
  setAnswering(null);
  const isAnswered = own.messages !== before;
  if (isAnswered) redraw();
  else draw();
  if (!own.isDeleted) keep(storage.saveChat, own);
  return isAnswered;
}

async function send(event) {
  event.preventDefault();
  const content = draft.value;
  const ids = attached;
  if (answering || byId("send").disabled || (content.trim() === "" && ids.length === 0)) return;
  setDraft("");
  setAttached([]);
  for (const id of ids) keep(images.save, id);
  if (!(await answer([...chat.messages, { role: "user", content, images: ids }]))) {
    setAttached([...ids, ...attached]);
    setDraft([content, draft.value].filter(Boolean).join("\n"));
  }
}

function retry() {
  if (!answering) answer(chat.messages.slice(0, -1));
}

function listChats() {
  const row = (saved) => {
    const title = saved.messages[0].content.slice(0, 80) || "An image";
    const choose = () => {
      if (saved.id !== chat.id) open(saved.id);
      byId("chats").close();
    };
    const remove = () => {
      if (!confirm(`Delete "${title}"?`)) return;
      keep(storage.deleteChat, saved);
      for (const id of saved.messages.flatMap((message) => message.images ?? [])) keep(images.forget, id);
      if (saved.id === chat.id) {
        chat.isDeleted = true;
        open();
      }
      listChats();
    };
    return element("li", {}, button("title", title, choose), button("", "Delete", remove));
  };
  byId("chat-list").replaceChildren(...storage.loadChats().map(row));
}

function openSettings() {
  for (const [name, value] of Object.entries({ ...settings, system: chat.system })) {
    settingsForm.elements[name].value = value;
  }
  if (!byId("settings").open) byId("settings").showModal();
}

function changeSetting({ target }) {
  settings[target.name] = target.value.trim();
  keep(storage.saveSettings, settings);
  if (target.name === "system") {
    chat.system = settings.system;
    keep(storage.saveChat, chat);
  }
  paint();
}

function paint() {
  document.documentElement.classList.toggle("dark", settings.theme ? settings.theme === "dark" : prefersDark.matches);
}

async function showModel() {
  const { id, modalities } = await describeModel(settings.key);
  byId("model").textContent = id;
  byId("attach").hidden = !modalities?.vision;
  complain("");
}

byId("composer").addEventListener("submit", send);
byId("stop").addEventListener("click", () => answering?.abort());
byId("new-chat").addEventListener("click", () => open());
byId("open-settings").addEventListener("click", openSettings);
byId("open-chats").addEventListener("click", () => {
  listChats();
  byId("chats").showModal();
});
settingsForm.addEventListener("input", changeSetting);
// If the key is still wrong, the next message says so.
byId("settings").addEventListener("close", () => showModel().catch(() => {}));
byId("attach").addEventListener("click", () => byId("picker").click());
byId("picker").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  // Otherwise the same file could not be chosen again.
  target.value = "";
});
draft.addEventListener("paste", ({ clipboardData }) => {
  // Office programs copy a picture of the text along with it.
  if (!byId("attach").hidden && !clipboardData.getData("text/plain")) attach([...clipboardData.files]);
});
draft.addEventListener("input", fitDraft);
draft.addEventListener("keydown", (event) => {
  // A phone's keyboard has no other way to start a line.
  const hasKeys = matchMedia("(pointer: fine)").matches;
  if (event.key === "Enter" && hasKeys && !event.shiftKey && !event.isComposing) send(event);
});
prefersDark.addEventListener("change", paint);
// A phone may end a hidden page without another event.
document.addEventListener("visibilitychange", () => {
  if (answering) keep(storage.saveChat, chat);
});
// Another tab has changed this chat.
addEventListener("storage", ({ key }) => {
  if (!answering && key?.endsWith(`.${chat.id}`)) open(chat.id);
});

paint();
open(location.hash.slice(1) || storage.loadChats()[0]?.id);
showModel().catch(report);
