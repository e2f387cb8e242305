// Finds and makes the page's elements. Text only ever becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

/** Appends a new element with these properties to `parent`, and returns the element. */
export function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** Sets an element's text if it differs, so that a screen reader announces only changes. */
export function show(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}
