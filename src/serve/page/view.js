// The elements of a message.

import { dataUrl } from "./images.js";
import { element, render } from "./markdown.js";

export function button(className, label, onclick) {
  return element("button", { type: "button", className, onclick }, label);
}

export function imageView(id, className, alt) {
  const image = element("img", { className, alt });
  dataUrl(id).then(
    (url) => image.setAttribute("src", url),
    (error) => image.setAttribute("alt", error.message),
  );
  return image;
}

export function userView({ content, images = [] }) {
  const pictures = images.map((id) => imageView(id, "", "An image"));
  return element("article", { className: "user", dir: "auto" }, ...pictures, content);
}

/** Returns the element, and a function that brings it up to date with the message. */
export function answerView(message, retry) {
  const thought = element("div", { className: "thought", dir: "auto" });
  const fold = element("details", {}, element("summary", {}, "Thought"), thought);
  const text = element("div", { className: "text", dir: "auto", onclick: copyCode });
  const status = element("span", { className: "status" });
  const copyAll = button("", "Copy", (event) => copy(message.content, event.target));
  const footer = element("footer", {}, status, copyAll, button("retry", "Retry", retry));
  const update = () => {
    fold.hidden = !message.thought;
    thought.textContent = message.thought;
    status.textContent = [message.rate && `${message.rate.toFixed(1)} tokens/s`, message.note]
      .filter(Boolean)
      .join(" · ");
    replaceChanged(text, render(message.content));
  };
  update();
  return { article: element("article", { className: "assistant" }, fold, text, footer), update };
}

/** Blocks that are finished stay, and so do a selection and a sideways scroll in them. */
function replaceChanged(parent, blocks) {
  const old = [...parent.children];
  for (const [index, block] of blocks.entries()) {
    if (!old[index]) parent.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  }
  for (const surplus of old.slice(blocks.length)) surplus.remove();
}

function copyCode({ target }) {
  if (target.matches(".copy")) copy(target.closest("figure").querySelector("code").textContent, target);
}

/** `navigator.clipboard` exists only on HTTPS and loopback, and a phone on the network has neither. */
function copy(text, source) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  source.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", fill);
  setTimeout(() => source.replaceChildren("Copy"), 1500);
}
