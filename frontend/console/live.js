// Draws the console's live view from the server's status: the throughput, the load and the batch.

import { byId, show } from "./dom.js";

const CHART_SECONDS = 60;
const RATE_SECONDS = 2; // The throughput is averaged over this long.
const MIN_GRID_CELLS = 32;

const count = (value) => Math.round(value).toLocaleString("en");
const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : count(value));
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

let samples = []; // One for each poll of the last CHART_SECONDS, oldest first.
let tiles = new Map(); // The element for each request in the batch.

/** Adds a sample with the current throughput, and drops those that have left the chart. */
function record(status) {
  const time = performance.now() / 1000;
  const generates = status.tasks.includes("generate");
  const tokens = generates ? status.generated_tokens : status.prompt_tokens;
  show("speed-title", generates ? "Tokens/s" : "Prompt tokens/s");
  const last = samples.at(-1);
  // The server has been restarted, or another model has been picked.
  if (tokens < last?.tokens || status.model !== last?.model || last?.down) samples = [];
  samples = samples.filter((sample) => time - sample.time <= CHART_SECONDS);
  const base = samples.findLast((sample) => time - sample.time >= RATE_SECONDS) ?? samples[0];
  const speed = base ? (tokens - base.tokens) / (time - base.time) : null;
  samples.push({ time, tokens, speed, model: status.model, down: status.error, slots: status.slots.length });
}

/** Draws the chart of tokens per second, scaled to its peak. */
function drawSpeed() {
  const known = samples.filter((sample) => sample.speed !== null);
  const now = samples.at(-1);
  const peak = Math.max(0, ...known.map((sample) => sample.speed));
  const xs = known.map((sample) => CHART_SECONDS - (now.time - sample.time));
  const points = known.map((sample, i) => `${xs[i]},${1 - sample.speed / (peak || 1)}`).join(" ");
  byId("curve").setAttribute("points", points);
  byId("area").setAttribute("points", points && `${xs[0]},1 ${points} ${CHART_SECONDS},1`);
  show("speed", rate(now.speed ?? 0));
  show("peak", rate(peak));
}

function drawLoad(status) {
  const used = (100 * status.kv_blocks_used) / (status.kv_blocks_total || 1);
  byId("kv-fill").style.width = `${used}%`;
  show("kv", status.kv_cache_tokens ? `${used.toFixed(1)}% of ${count(status.kv_cache_tokens)} tokens` : "none");
  show("running", count(status.running));
  show("waiting", count(status.waiting));
  const ofPrompts = (tokens) => `${count((100 * tokens) / (status.prompt_tokens || 1))}%`;
  show("hits", ofPrompts(status.cached_tokens));
  show("preemptions", count(status.preemptions));

  byId("host").hidden = !status.host_bytes_total;
  const hostUsed = (100 * status.host_bytes_used) / (status.host_bytes_total || 1);
  byId("host-fill").style.width = `${hostUsed}%`;
  show("host-size", `${hostUsed.toFixed(1)}% of ${(status.host_bytes_total / 2 ** 30).toFixed(1)} GiB`);
  show("device-hits", ofPrompts(status.cached_tokens - status.host_cached_tokens));
  show("host-hits", ofPrompts(status.host_cached_tokens));
}

/** Sizes the grid for the fullest batch of the last minute, and returns its number of columns. */
function drawGrid() {
  const most = Math.max(MIN_GRID_CELLS, ...samples.map((sample) => sample.slots));
  const cells = 2 ** Math.ceil(Math.log2(most));
  const columns = 2 ** Math.ceil(Math.log2(cells) / 2);
  if (byId("places").childElementCount !== cells) {
    byId("places").replaceChildren(...Array.from({ length: cells }, () => document.createElement("div")));
    byId("slots").style.setProperty("--columns", columns);
    byId("slots").classList.toggle("dense", columns > 8);
  }
  return columns;
}

/** Draws a tile for each request in the batch. A tile is reused, so it slides to a new slot. */
function drawSlots(slots) {
  const columns = drawGrid();
  const before = tiles;
  tiles = new Map();
  slots.forEach((slot, index) => {
    // A request keeps its row when its slot changes. Rows are reused, so the key also has the
    // prompt's length, to tell this request from the row's previous one.
    const key = `${slot.row} ${slot.prompt_tokens}`;
    const tile = before.get(key) ?? byId("slots").appendChild(document.createElement("div"));
    tiles.set(key, tile);
    tile.className = slot.decoding ? "tile" : "tile prefill";
    tile.textContent = compact(slot.computed_tokens);
    tile.title = `Slot ${index}, row ${slot.row}: ${count(slot.computed_tokens)} tokens computed, a prompt of ${count(slot.prompt_tokens)}`;
    tile.style.setProperty("--x", index % columns);
    tile.style.setProperty("--y", Math.floor(index / columns));
    tile.style.setProperty("--done", `${(100 * slot.computed_tokens) / slot.prompt_tokens}%`);
  });
  for (const [key, tile] of before) if (!tiles.has(key)) tile.remove();
  const decodes = slots.filter((slot) => slot.decoding).length;
  show("decodes", count(decodes));
  show("prefills", count(slots.length - decodes));
}

/** Draws a reply of /status. Returns whether the figures are still moving. */
export function drawStatus(status) {
  record(status);
  drawSpeed();
  drawLoad(status);
  drawSlots(status.slots);
  return samples.at(-1).speed > 0;
}

drawGrid();
