// Lists the models of a server that has several, and keeps which of them the user has picked.
// The live view follows the picked model. The chat follows it only if it generates text.

import { add, byId } from "./dom.js";

const TASKS = { generate: "generates", embed: "embeds", score: "scores", classify: "classifies" };

let picked = 0;
let chatting = 0;
let names = [];

const generates = (model) => model.tasks.includes("generate");

/** The `model` for a chat request. With one model it is left out, so the server may be replaced. */
export const chatModelName = () => (names.length > 1 ? names[chatting] : undefined);

function addRow(name, index) {
  const row = add(byId("model-list"), "label");
  const button = add(row, "input", { type: "radio", name: "model", checked: index === picked });
  button.addEventListener("change", () => (picked = index));
  add(row, "b", { textContent: name, title: name });
  add(row, "span");
}

function describe(model) {
  const load = model.running + model.waiting ? `${model.running} running, ${model.waiting} waiting` : "idle";
  return `${model.tasks.map((task) => TASKS[task]).join(" and ")} · ${model.error ? "down" : load}`;
}

/** Draws the list from a reply of /status. Returns the figures of the picked model and the chat's. */
export function drawModels(status) {
  const models = status.models ?? [status];
  if (JSON.stringify(names) !== JSON.stringify((names = models.map(({ model }) => model)))) {
    picked = chatting = Math.max(models.findIndex(generates), 0);
    byId("model-list").replaceChildren();
    if (status.models) names.forEach(addRow);
    byId("models").hidden = !status.models;
  }
  if (generates(models[picked])) chatting = picked;
  [...byId("model-list").children].forEach((row, index) => {
    row.lastChild.textContent = describe(models[index]);
    row.lastChild.classList.toggle("error", Boolean(models[index].error));
  });
  const chat = generates(models[chatting]) ? models[chatting] : null;
  byId("message").placeholder = status.models && chat ? `Send a message to ${chat.model}` : "Send a message";
  return { shown: models[picked], chat };
}
