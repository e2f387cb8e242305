// Adds the API key to the console's requests, and asks the user for it when the server answers 401.
// The key is kept in sessionStorage, so only this tab has it.

import { byId } from "./dom.js";

const form = byId("unlock");

form.addEventListener("submit", (event) => {
  event.preventDefault();
  // fetch() throws on some characters in a header. With "?" for them, the key is merely wrong.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("key-error").hidden = true;
  byId("key").select(); // If the key is wrong, typing replaces it.
});

function ask(refused) {
  byId("key-error").hidden = !refused;
  if (!form.hidden) return;
  form.hidden = false;
  if (!byId("message").value) byId("key").focus();
}

function stopAsking() {
  if (form.contains(document.activeElement)) byId("message").focus();
  form.hidden = true;
  form.reset();
}

/** Calls fetch() with the stored key. A 401 shows the key's form, and a success hides it. */
export async function fetchWithKey(path, request) {
  const key = sessionStorage.getItem("key");
  const headers = { ...request.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...request, headers });
  // The response says nothing about a key that was entered meanwhile.
  if (key === sessionStorage.getItem("key")) {
    if (response.status === 401) ask(key !== null);
    else if (response.ok) stopAsking();
  }
  return response;
}
