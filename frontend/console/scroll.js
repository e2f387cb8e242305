// Keeps the end of the chat in view, unless the user has scrolled up to read.
// Only a move upwards stops that. The end also leaves the view when the pane shrinks.

import { byId } from "./dom.js";

const NEAR_END_PX = 40;
const pane = byId("messages");

let following = true;
let lastTop = 0;

function noticeScroll() {
  const below = pane.scrollHeight - pane.scrollTop - pane.clientHeight;
  if (below < 2 || (pane.scrollTop > lastTop && below < NEAR_END_PX)) following = true;
  else if (pane.scrollTop < lastTop) following = false;
  lastTop = pane.scrollTop;
}

/** Scrolls to the end, and follows it from now on. */
export function scrollToEnd() {
  following = true;
  pane.scrollTop = pane.scrollHeight;
  lastTop = pane.scrollTop;
}

/** Runs a change to the chat, and then scrolls to the end if that is being followed. */
export function withAutoScroll(change) {
  noticeScroll(); // The event for the user's last move may not have come yet.
  change();
  if (following) scrollToEnd();
}

pane.addEventListener("scroll", noticeScroll);
new ResizeObserver(() => following && scrollToEnd()).observe(pane);
