// The grid of replicas: a row each while they are few, a square each when they are many.

import { $, arrowKeys, choose, el, fill } from "./dom.js";
import { replicaName, words } from "./format.js";

const MOST_ROWS = 12;

const outcome = ({ state, exit_code }) => (exit_code === null ? words(state) : `exit ${exit_code}`);

export class Replicas {
  #grid = $("#replicas");
  #caption = $("#replica-caption");
  #names = [];
  #drawn;

  constructor(onChoose) {
    arrowKeys(this.#grid);
    this.#grid.addEventListener("click", ({ target }) => {
      const cell = target.closest("[role=option]");
      if (cell) onChoose(cell.dataset.name);
    });
  }

  draw(replicas, chosen, culprit) {
    const key = JSON.stringify([replicas, chosen, culprit]);
    if (key === this.#drawn) return;
    this.#drawn = key;
    const many = replicas.length > MOST_ROWS;
    const names = replicas.map(replicaName);
    // The cells outlive their contents, so that the keyboard's focus stays where it is.
    if (String(names) !== String(this.#names)) {
      fill(this.#grid, ...names.map((name) => el("div", { role: "option", "data-name": name })));
    }
    this.#names = names;
    this.#grid.classList.toggle("many", many);
    replicas.forEach((replica, index) => drawCell(this.#grid.children[index], replica, culprit, many));
    const cell = this.#grid.children[names.indexOf(chosen)];
    choose(this.#grid, cell);
    this.#caption.textContent = replicas.length ? ((many && cell?.title) || "") : "None are known.";
    $("#tally").textContent = tally(replicas);
  }
}

function drawCell(cell, replica, culprit, many) {
  const name = replicaName(replica);
  const exit = replica.exit_code !== null && outcome(replica);
  const about = [name, replica.host, words(replica.state), exit, name === culprit && "failed first"];
  cell.title = about.filter(Boolean).join(" · ");
  cell.dataset.state = replica.state;
  cell.classList.toggle("culprit", name === culprit);
  if (many) return fill(cell);
  cell.setAttribute("aria-label", cell.title);
  return fill(
    cell,
    el("b", {}, name),
    el("span", { class: "muted grow" }, replica.host),
    name === culprit && el("span", { class: "badge", "data-state": "FAILED" }, "Culprit"),
    el("span", {}, outcome(replica)),
  );
}

function tally(replicas) {
  const counts = new Map();
  for (const { state } of replicas) counts.set(state, (counts.get(state) ?? 0) + 1);
  return [...counts].map(([state, count]) => `${count} ${state.toLowerCase()}`).join(", ");
}
