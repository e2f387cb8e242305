// Holds the images of the message being written: pasted, dropped or chosen with the button.
// Each is kept as a data URL, which the page both shows and sends. The server judges the file itself.

import { add, byId, show } from "./dom.js";
import { maxImages } from "./status.js";

let images = []; // Each has a `name` and a `url`.
let reading = Promise.resolve(); // Files are read one after another, so that they keep their order.

export const attached = () => images;

/** Resolves once every file that the user has added so far is attached or refused. */
export const filesRead = () => reading;

export function setAttached(list) {
  images = list;
  show("attach-error", "");
  byId("attachments").replaceChildren();
  for (const image of images) {
    const onclick = () => {
      setAttached(images.filter((other) => other !== image));
      byId("message").focus();
    };
    const label = `Remove ${image.name}`;
    const button = add(byId("attachments"), "button", { type: "button", ariaLabel: label, title: label, onclick });
    add(button, "img", { src: image.url, alt: "" });
  }
}

/** Returns a file as a data URL, once the browser has shown that it is an image. */
async function readImage(file) {
  const url = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  await Object.assign(new Image(), { src: url }).decode();
  return url;
}

async function attach(files) {
  const refusals = [];
  for (const file of files) {
    if (images.length >= maxImages) {
      refusals.push(maxImages ? `This server takes at most ${maxImages} in a chat.` : "This server takes no images.");
      break;
    }
    const url = await readImage(file).catch(() => null);
    if (url) setAttached([...images, { name: file.name, url }]);
    else refusals.push(`${file.name} is not a JPEG, PNG, WebP or GIF image.`);
  }
  show("attach-error", refusals.join(" "));
}

function attachInTurn(fileList) {
  const files = [...fileList]; // The browser empties its own list when the event ends.
  reading = reading.then(() => attach(files));
}

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the selected text along with it, and the text is what is meant.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachInTurn(files);
});
// Without this, the browser would open a dropped file in place of the chat.
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") attachInTurn(event.dataTransfer.files);
  });
}
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attachInTurn(target.files);
  target.value = "";
  byId("message").focus();
});
