// The grid of replicas: a row each while they are few, a square each when they are many.

import { $, arrowKeys, choose, el, fill, whenChanged } from "./dom.js";
import { replicaName, sentenceCase } from "./format.js";

const MAX_ROWS = 12;

const outcome = ({ state, exit_code }) => (exit_code === null ? sentenceCase(state) : `exit ${exit_code}`);

const grid = $("#replicas");

export function onReplicaChosen(listener) {
  arrowKeys(grid);
  grid.addEventListener("click", ({ target }) => {
    const cell = target.closest("[role=option]");
    if (cell) listener(cell.dataset.name);
  });
}

// The cells outlive their contents, so that the keyboard's focus stays where it is.
const makeCells = whenChanged((names) => {
  fill(grid, ...names.map((name) => el("div", { role: "option", "data-name": name })));
});

export const drawReplicas = whenChanged((replicas, chosen, culprit) => {
  const many = replicas.length > MAX_ROWS;
  const names = replicas.map(replicaName);
  makeCells(names);
  grid.classList.toggle("many", many);
  replicas.forEach((replica, index) => drawCell(grid.children[index], replica, culprit, many));
  const cell = grid.children[names.indexOf(chosen)];
  choose(grid, cell);
  $("#replica-caption").textContent = replicas.length ? ((many && cell?.title) || "") : "None are known.";
  $("#tally").textContent = tally(replicas);
});

function drawCell(cell, replica, culprit, many) {
  const name = replicaName(replica);
  const exit = replica.exit_code !== null && outcome(replica);
  const about = [name, replica.host, sentenceCase(replica.state), exit, name === culprit && "failed first"];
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
