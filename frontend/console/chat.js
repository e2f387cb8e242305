// Holds the conversation: decides which turns the model is sent, and what to offer after a failure.
// A turn joins the history only if its reply has text. One reply runs at a time.

import { byId } from "./dom.js";
import { chatModelName } from "./models.js";
import { withAutoScroll } from "./scroll.js";
import { contextLength } from "./status.js";
import { streamChat } from "./stream.js";
import { Turn } from "./turn.js";

const isTooLong = (error) => error?.code === "context_length_exceeded";
const newerHalf = (turns) => turns.slice(Math.ceil(turns.length / 2));

/** Compares two questions, each of which has a `text` and a list of `images`. */
export const isSame = (one, other) =>
  one.text === other.text &&
  one.images.length === other.images.length &&
  one.images.every((image, index) => image.url === other.images[index].url);

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...parts, { type: "text", text }] : text };
}

export class Chat {
  #form;
  #history = [];
  #last = null; // The latest turn, which may have failed.
  #handedBack = false; // Whether its message went back into the input.
  #running = null; // The AbortController of the reply in progress.

  /** `form` has the functions through which the chat uses the composer. See composer.js. */
  constructor(form) {
    this.#form = form;
  }

  get busy() {
    return this.#running !== null;
  }

  /** Sends a message. It takes the place of the last turn if it is another try at that turn. */
  send(question) {
    const last = this.#last;
    if (this.#handedBack || (last?.failure && isSame(last.question, question))) this.#removeLast();
    else if (last && !last.answer) last.markDropped();
    this.#run(question);
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.#history = [];
    this.#last = null;
    this.#handedBack = false;
    byId("messages").replaceChildren();
  }

  #removeLast() {
    this.#last.element.remove();
    this.#history = this.#history.filter((turn) => turn !== this.#last);
  }

  /** Shows a new turn, and streams its reply. With `dropOld`, it leaves out turns until the rest fit. */
  async #run(question, dropOld = false) {
    this.#last?.withdrawOffer();
    const turn = (this.#last = new Turn(question));
    let context = dropOld ? newerHalf(this.#history) : this.#history;
    this.#setRunning(new AbortController());
    let error = await this.#stream(turn, context);
    while (dropOld && isTooLong(error) && context.length) {
      context = newerHalf(context);
      error = await this.#stream(turn, context);
    }
    this.#setRunning(null);
    if (turn !== this.#last) return; // "New chat" was pressed meanwhile.
    withAutoScroll(() => {
      turn.end(error);
      // Old turns are dropped only now, so that none is lost for a message that can never fit.
      if (turn.answer) {
        for (const old of this.#history) if (!context.includes(old)) old.markDropped();
        this.#history = [...context, turn];
      }
      this.#offerWayOn(turn, context);
    });
    this.#handedBack = Boolean(error) && !turn.answer && this.#form.handBack(question);
  }

  /** Streams the reply to `turn` after the turns of `context`. Returns the error, or null. */
  async #stream(turn, context) {
    const { system, ...sampling } = this.#form.settings();
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...context.flatMap(({ question, answer }) => [userMessage(question), { role: "assistant", content: answer }]),
      userMessage(turn.question),
    ];
    const request = { model: chatModelName(), messages, ...sampling };
    try {
      for await (const chunk of streamChat(request, this.#running.signal)) turn.read(chunk);
      return null;
    } catch (error) {
      return error;
    }
  }

  /** Adds the buttons that lead on from a full context or a failure. */
  #offerWayOn(turn, context) {
    const resend = ({ dropOld = false, anew = false }) => () => {
      this.#removeLast();
      if (anew) this.clear();
      this.#form.takeBack(turn.question);
      this.#run(turn.question, dropOld);
    };
    const filled = turn.finishReason === "length" && turn.usage?.total_tokens >= contextLength;
    if ((filled || isTooLong(turn.failure)) && context.length) {
      turn.offer("The chat has filled the model's context. You can send this message again with less before it.", {
        "Drop old turns": resend({ dropOld: true }),
        "Start anew": resend({ anew: true }),
      });
    } else if (isTooLong(turn.failure)) {
      turn.offer("This message is too long even with no turns before it.", {});
    } else if (turn.failure) {
      turn.offer("", { "Try again": resend({}) });
    }
  }

  #setRunning(controller) {
    this.#running = controller;
    this.#form.showBusy(this.busy);
  }
}
