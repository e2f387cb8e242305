// Shows one turn of the chat: the user's message, and the reply with its reasoning and timings.

import { add, byId } from "./dom.js";
import { showMarkdown, showTyped } from "./markdown.js";
import { scrollToEnd, withAutoScroll } from "./scroll.js";

const DRAW_MS = 50; // Each draw parses the whole reply, so chunks are drawn together.

export class Turn {
  question;
  answer = "";
  usage = null;
  finishReason = null;
  failure = null;
  element = add(byId("messages"), "div", { className: "turn" });
  #reply;
  #text;
  #thought = null;
  #reasoning = "";
  #drawTimer = null;
  #sentAt = performance.now();
  #firstTokenAt = null;
  #lastTokenAt = null;

  constructor(question) {
    this.question = question;
    if (question.images.length) {
      const images = add(this.element, "div", { className: "images" });
      for (const { name, url } of question.images) add(images, "img", { src: url, alt: name });
    }
    if (question.text.trim()) showTyped(add(this.element, "div", { className: "user prose" }), question.text);
    this.#reply = add(this.element, "div", { className: "assistant", ariaBusy: "true" });
    this.#text = add(this.#reply, "div", { className: "text prose" });
    scrollToEnd();
  }

  /** Takes in one chunk of the stream. */
  read(chunk) {
    this.usage = chunk.usage ?? this.usage;
    for (const { delta, finish_reason } of chunk.choices) {
      this.finishReason = finish_reason ?? this.finishReason;
      if (!delta.reasoning && !delta.content) continue;
      this.#reasoning += delta.reasoning ?? "";
      this.answer += delta.content ?? "";
      this.#lastTokenAt = performance.now();
      this.#firstTokenAt ??= this.#lastTokenAt;
      this.#drawTimer ??= setTimeout(() => withAutoScroll(() => this.#draw()), DRAW_MS);
    }
  }

  /** Shows the rest of the reply, the error if there is one, and the token count and the timings. */
  end(error) {
    const stopped = error?.name === "AbortError";
    this.failure = stopped ? null : error;
    this.#draw();
    this.#reply.ariaBusy = "false";
    if (this.failure) add(this.#reply, "p", { className: "error", role: "alert", textContent: error.message });
    const notes = this.#timings();
    if (stopped) notes.unshift("Stopped");
    else if (this.finishReason === "length") notes.unshift("Cut off at the token limit");
    else if (this.finishReason === "abort") notes.unshift("Aborted by the server");
    if (notes.length) this.#addNote(notes.join(" · "));
  }

  /** Adds a line of advice, and a button for each of `actions`, which maps labels to functions. */
  offer(advice, actions) {
    const offer = add(this.#reply, "div", { className: "offer" });
    if (advice) add(offer, "p", { textContent: advice });
    for (const [label, onclick] of Object.entries(actions)) {
      add(offer, "button", { type: "button", textContent: label, onclick });
    }
  }

  withdrawOffer() {
    this.#reply.querySelector(".offer")?.remove();
  }

  /** Marks the turn as one that stays on the page, but is no longer sent to the model. */
  markDropped() {
    this.element.classList.add("dropped");
    this.#addNote("The model no longer sees this turn.");
  }

  /** Draws the text so far. The reasoning folds away when the answer begins. */
  #draw() {
    clearTimeout(this.#drawTimer);
    this.#drawTimer = null;
    if (this.#reasoning && !this.#thought) {
      const details = add(this.#reply, "details", { open: true });
      add(details, "summary", { textContent: "Reasoning" });
      this.#thought = add(details, "div", { className: "thought" });
      this.#thought.append("");
      this.#text.before(details);
    }
    if (this.#thought) {
      const shown = this.#thought.firstChild;
      shown.appendData(this.#reasoning.slice(shown.length));
      if (this.answer.trim() && !this.#text.hasChildNodes()) this.#thought.parentElement.open = false;
    }
    showMarkdown(this.#text, this.answer);
  }

  #timings() {
    const tokens = this.usage?.completion_tokens;
    const notes = tokens ? [`${tokens} ${tokens === 1 ? "token" : "tokens"}`] : [];
    if (this.#firstTokenAt !== null) notes.push(`first in ${Math.round(this.#firstTokenAt - this.#sentAt)} ms`);
    // Over 20 ms or less, the rate would measure the network and not the model.
    const decodeMs = this.#lastTokenAt - this.#firstTokenAt;
    if (tokens > 1 && decodeMs > 20) notes.push(`${((1000 * (tokens - 1)) / decodeMs).toFixed(1)} tokens/s`);
    return notes;
  }

  #addNote(text) {
    add(this.#reply, "p", { className: "note", textContent: text });
  }
}
