// Shows a message's text as Markdown. markdown-it only parses: the elements are built here from its
// tokens, so no text is ever read as HTML, and no element loads anything.

import { add } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";

const parser = new MarkdownIt({ html: false });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url); // Any other link stays text.

const COPIED_MS = 1500;
// Each of these takes its side of the page from its first words. style.css directs each line.
const DIRECTED_TAGS = new Set(["ul", "ol", "blockquote", "table"]);

/** Makes `element` show this Markdown. Call it again as the text grows. */
export function showMarkdown(element, text) {
  const wanted = document.createDocumentFragment();
  build(wanted, parser.parse(text, {}));
  patch(element, wanted);
}

/** Shows a user's text as it was typed, so that `__init__` is not bold, but sets its code apart. */
export function showTyped(element, text) {
  const lines = text.split("\n");
  const addLines = (start, end) => {
    const prose = lines.slice(start, end).join("\n").replace(/^\n+|\n+$/g, "");
    if (!prose) return;
    const paragraph = add(element, "p");
    prose.split(/`([^`\n]+)`/).forEach((part, i) => (i % 2 ? addCode(paragraph, part) : paragraph.append(part)));
  };
  let next = 0;
  for (const token of parser.parse(text, {})) {
    if (token.type !== "fence" || token.level > 0) continue;
    addLines(next, token.map[0]);
    addCodeBlock(element, token);
    next = token.map[1];
  }
  addLines(next);
}

/** Appends the nodes for a flat list of tokens, in which `nesting` opens and closes elements. */
function build(parent, tokens) {
  for (const token of tokens) {
    if (token.hidden) continue; // A paragraph in a tight list has no element.
    if (token.nesting > 0) parent = open(parent, token);
    else if (token.nesting < 0) parent = parent.parentNode;
    else if (token.type === "inline") build(parent, token.children);
    else if (token.type === "fence" || token.type === "code_block") addCodeBlock(parent, token);
    else if (token.type === "code_inline") addCode(parent, token.content);
    else if (token.type === "image") addImageAsLink(parent, token);
    else if (token.type === "hr") add(parent, "hr");
    else parent.append(token.tag === "br" ? "\n" : token.content);
  }
}

/** Appends the element that a token opens, and returns it. */
function open(parent, token) {
  if (token.tag === "a") return addLink(parent, token.attrGet("href"));
  const element = add(parent, token.tag);
  if (DIRECTED_TAGS.has(token.tag) && token.level === 0) element.dir = "auto";
  for (const [name, value] of token.attrs ?? []) {
    if (name === "start") element.start = value;
    if (name === "style") element.style.textAlign = value.replace("text-align:", "");
  }
  return element;
}

function addLink(parent, href) {
  // The parser gives an empty address to a link that has none, as in "[text]()".
  if (!href) return add(parent, "span");
  return add(parent, "a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function addImageAsLink(parent, token) {
  const source = token.attrGet("src");
  const link = parent.closest("a") ? parent : addLink(parent, source);
  link.append(`Image: ${token.content || source}`);
}

function addCode(parent, text) {
  return add(parent, "code", { textContent: text, dir: "ltr" });
}

function addCodeBlock(parent, token) {
  const block = add(parent, "figure", { dir: "ltr" });
  const caption = add(block, "figcaption");
  add(caption, "span", { textContent: token.info.trim() });
  const button = add(caption, "button", { type: "button", textContent: "Copy" });
  const code = addCode(add(block, "pre"), token.content.replace(/\n$/, ""));
  button.addEventListener("click", () => {
    // navigator.clipboard does not exist on a page that another machine serves over plain HTTP.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
}

/** Gives `shown` the children of `wanted`. Nodes are kept, so a selection or a click survives. */
function patch(shown, wanted) {
  const olds = [...shown.childNodes];
  const news = [...wanted.childNodes];
  news.forEach((node, i) => {
    const old = olds[i];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node.data?.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.tagName !== "BUTTON") patch(old, node); // A button may be saying "Copied".
  });
  for (const old of olds.slice(news.length)) old.remove();
}
