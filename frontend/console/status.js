// Polls the server, says what state it is in, and passes its figures to the live view.
// Figures that the latest poll did not bring are marked stale. Polling stops while the page is hidden.

import { byId, show } from "./dom.js";
import { fetchWithKey } from "./key.js";
import { drawStatus } from "./live.js";
import { drawModels } from "./models.js";

const BUSY_POLL_MS = 250;
const IDLE_POLL_MS = 1000;
const LATE_MS = 2000;
const TIMEOUT_MS = 8000;
// For a 503's message: the state's name, and what it means for the chat. Any other is shown as it is.
const OUTAGES = new Map([
  ["the model is still loading", ["Loading", "The model is still loading."]],
  ["the engine is restarting", ["Restarting", "The engine is restarting. An open reply goes on when it is back."]],
  ["the server is shutting down", ["Shutting down", "The server is shutting down, and takes no new messages."]],
]);

export let contextLength = Infinity; // The server's, once it has answered.
export let maxImages = Infinity;
let updatedAt = null;

function showState(name, { notice = "", stale = true } = {}) {
  show("state", name);
  show("notice", notice);
  show("stale", stale && updatedAt ? `These figures are stale. They are from ${updatedAt.toLocaleTimeString()}.` : "");
  document.body.classList.toggle("down", stale);
}

async function showRefusal(response) {
  if (response.status === 401) return showState("Needs its key");
  const message = (await response.json().catch(() => null))?.error?.message;
  if (!message) return showState(`No connection (${response.status})`); // A proxy has answered.
  const [name, notice] = OUTAGES.get(message) ?? ["Not ready", message];
  showState(name, { notice });
}

/** Shows a reply of /status. Returns whether the engine is active, and so worth polling fast. */
function showStatus(whole) {
  const { shown: status, chat } = drawModels(whole);
  const busy = status.running + status.waiting > 0;
  const down = status.replicas.filter((replica) => !replica.ready).length;
  let notice = chat ? "" : "This server has no model that generates text.";
  if (down) notice = `Replicas that are restarting or silent: ${down} of ${status.replicas.length}.`;
  if (status.error) notice = `${status.model} is down: ${status.error}.`;
  contextLength = chat?.max_model_len ?? Infinity;
  maxImages = chat?.max_images ?? 0;
  byId("attach").hidden = !maxImages;
  updatedAt = new Date();
  showState(status.error ? "Down" : busy ? "Busy" : "Idle", { notice, stale: false });
  show("model", `${status.model} · ${status.device} · ${status.dtype}`);
  return drawStatus(status) || busy;
}

/** Polls once. Returns whether the engine is active. */
async function refresh() {
  const request = { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
  // A poll can hang, and the figures must not pass for current meanwhile.
  const late = setTimeout(() => document.body.matches(".down") || showState("No answer"), LATE_MS);
  try {
    // Only /health tells of a shutdown, because /status answers until the open requests have ended.
    let response = await fetch("health", request);
    if (response.ok) response = await fetchWithKey("status", request);
    if (response.ok) return showStatus(await response.json());
    await showRefusal(response);
  } catch {
    showState("No connection");
  } finally {
    clearTimeout(late);
  }
  return false;
}

/** Waits for this long, or while the page is hidden. Showing the page, submitting a form or picking a model ends it. */
function pause(milliseconds) {
  const over = new AbortController();
  return new Promise((resolve) => {
    if (!document.hidden) setTimeout(resolve, milliseconds);
    document.addEventListener("visibilitychange", resolve, { signal: over.signal });
    byId("model-list").addEventListener("change", resolve, { signal: over.signal });
    document.addEventListener("submit", () => setTimeout(resolve, 50), { signal: over.signal });
  }).finally(() => over.abort());
}

async function poll() {
  for (;;) await pause((await refresh()) ? BUSY_POLL_MS : IDLE_POLL_MS);
}

poll();
