// DOM helpers. A job's text only ever becomes a text node or an attribute's value, never markup.

export const $ = (selector) => document.querySelector(selector);

/** Make an element. Attributes named `on…` are listeners; children that are false or null are left out. */
export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.filter(Boolean));
  return node;
}

/** Show the text, or hide the node if there is none. */
export function setText(node, text) {
  if (node.textContent !== (text || "")) node.textContent = text || "";
  node.hidden = !text;
}

/** Wrap a drawing function so that it skips the same data, which keeps the reader's focus and selection. */
export function whenChanged(draw) {
  let last;
  return (...data) => {
    const key = JSON.stringify(data);
    if (key !== last) draw(...data);
    last = key;
  };
}

/** Make a listbox one tab stop, in which the arrow keys, Home and End choose an option as a click does. */
export function arrowKeys(listbox) {
  listbox.addEventListener("keydown", (event) => {
    const options = [...listbox.children];
    const at = options.indexOf(document.activeElement);
    const row = options.filter((option) => option.offsetTop === options[0].offsetTop).length;
    const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - row, ArrowDown: at + row };
    const to = { ...moves, Home: 0, End: options.length - 1, Enter: at, " ": at }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    options[to]?.focus();
    options[to]?.click();
  });
}

/** Mark one option of a listbox as chosen. */
export function choose(listbox, chosen) {
  for (const option of listbox.children) {
    option.setAttribute("aria-selected", option === chosen);
    option.tabIndex = option === (chosen ?? listbox.firstChild) ? 0 : -1;
  }
}

/** Fill a description list with the facts that have a value. */
export function fillFacts(list, facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  return fill(list, ...known.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

export const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
