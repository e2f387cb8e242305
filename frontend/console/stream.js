// Posts a chat to /v1/chat/completions, and reads its server-sent events.
// A stream either reaches its "[DONE]", or throws an error whose message is meant for the user.

import { fetchWithKey } from "./key.js";

const CUT = "The connection was lost before the reply ended.";

const serverError = ({ message, code }) => Object.assign(new Error(message), { code });

/** Yields the reply's chunks. An error from the server has its `code`, and a stop is an AbortError. */
export async function* streamChat(fields, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options: options });
  const request = { method: "POST", headers: { "content-type": "application/json" }, body, signal };
  const failWith = (message) => () => {
    signal.throwIfAborted();
    throw new Error(message);
  };
  const response = await fetchWithKey("v1/chat/completions", request).catch(failWith("The server cannot be reached."));
  if (!response.ok) throw await refusalIn(response);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read().catch(failWith(CUT))).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw serverError(chunk.error);
      yield chunk;
    }
  }
  throw new Error(CUT);
}

/** Returns the error in a response. Headrace's own errors are JSON, and a proxy's seldom are. */
async function refusalIn(response) {
  if (response.status === 401) return new Error("The server needs its API key. Enter it above.");
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) return serverError(error);
  const status = `${response.status} ${response.statusText}`.trim();
  return new Error(`The server, or a proxy in front of it, answered ${status}.`);
}
