// What the tables of the sweep and of the report share.

import { el, fill } from "./dom.js";

/** Return the order after a click on a column: the other way round if it is sorted already. */
export const resorted = (order, sort, descending = false) => ({
  sort,
  descending: order.sort === sort ? !order.descending : descending,
});

export function sortableHeader(key, label, order, onSort, attributes = {}) {
  const direction = order.descending ? "descending" : "ascending";
  const button = el("button", { type: "button", "data-key": key, onclick: () => onSort(key) }, label);
  return el("th", { scope: "col", "aria-sort": order.sort === key ? direction : "none", ...attributes }, button);
}

/** Replace a table's rows. The keyboard's focus stays on the button or link that it was on. */
export function fillTable(table, head, body) {
  const focused = table.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(table, el("thead", {}, ...head), el("tbody", {}, ...body));
  const controls = [...table.querySelectorAll("[data-key]")];
  controls.find(({ dataset }) => dataset.key === focused)?.focus({ preventScroll: true });
}
