// Connects the form under the chat to the conversation: the input, the settings, the buttons and keys.
// The focus goes back to the input after each action, and no button is hidden while it may have it.

import { attached, filesRead, setAttached } from "./attachments.js";
import { Chat, isSame } from "./chat.js";
import { byId } from "./dom.js";

const form = byId("composer");
const input = byId("message");
const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

const draft = () => ({ text: input.value, images: attached() });

function setDraft({ text = "", images = [] } = {}) {
  input.value = text;
  setAttached(images);
}

const chat = new Chat({
  settings: () => ({
    system: byId("system").value,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
  }),

  showBusy(busy) {
    byId("send").ariaDisabled = busy;
    byId("stop").ariaDisabled = !busy;
  },

  /** Puts a message that got no reply into the input. Returns false if a draft is in the way. */
  handBack(question) {
    if (input.value || attached().length) return false;
    setDraft(question);
    return true;
  },

  /** Undoes `handBack` for a message that a button sends again, unless the user has edited it. */
  takeBack(question) {
    if (isSame(draft(), question)) setDraft();
    focusInput();
  },
});

/** Focuses the input, except on a touch screen, whose keyboard would then cover the reply. */
function focusInput() {
  if (!matchMedia("(pointer: coarse)").matches) input.focus();
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle").ariaExpanded = shown;
  if (shown) byId("settings").scrollIntoView({ block: "nearest" });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  focusInput();
  await filesRead();
  const question = draft();
  if (chat.busy || !(question.text.trim() || question.images.length)) return;
  setDraft();
  chat.send(question);
});
// The browser can point out an invalid setting only while the settings are visible.
form.addEventListener("invalid", () => showSettings(true), true);
input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) chat.stop();
});
byId("send").addEventListener("click", (event) => {
  // A refused message can be back in the input before the second click of a double click.
  if (event.detail > 1) event.preventDefault();
  focusInput();
});
byId("stop").addEventListener("click", () => {
  chat.stop();
  focusInput();
});
byId("toggle").addEventListener("click", () => showSettings(byId("settings").hidden));
byId("clear").addEventListener("click", () => {
  chat.clear();
  focusInput();
});
focusInput();
