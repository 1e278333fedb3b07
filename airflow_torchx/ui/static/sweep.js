// Compares a sweep's members: a table that the server sorts, and the curves of its first rows in one plot.

import { Poller, get } from "./api.js";
import { $, el, fill, isPressed, setText, whenChanged } from "./dom.js";
import { isNotFinite, number, plural, sentenceCase } from "./format.js";
import { drawCurves, loadLibrary, swatch } from "./plot.js";
import { fillTable, resorted, sortableHeader } from "./table.js";

const GROUPS = { argument: "Arguments", result: "Result", metric: "Last metrics" };
const UNFINISHED = ["PENDING", "RUNNING", "UNKNOWN", "NOT_STARTED"];

export class Sweep {
  #poller = new Poller((problem) => setText($("#sweep-notice"), problem));
  #query = { sort: "index", descending: false, metric: undefined };
  #source;
  #curves = [];

  constructor(onChoose) {
    this.onChoose = onChoose;
    $("#sweep-metric").addEventListener("change", ({ target }) => this.#ask({ metric: target.value }));
    $("#sweep-log-scale").addEventListener("click", ({ target }) => {
      target.ariaPressed = !isPressed(target);
      this.redraw();
    });
  }

  /** `source.members` is "mapped" or "items". */
  open(source) {
    if (JSON.stringify(source) === JSON.stringify(this.#source)) return;
    this.#source = source;
    this.#ask({});
  }

  close() {
    this.#source = undefined;
    this.#poller.stop();
  }

  redraw() {
    if (!this.#source || !this.#curves.length) return;
    drawCurves($("#sweep .plot"), this.#curves, { logScale: isPressed($("#sweep-log-scale")), xaxis: { nticks: 10 } });
  }

  #ask(changes) {
    Object.assign(this.#query, changes);
    const { members, attempt } = this.#source;
    this.#poller.start(async (signal) => {
      const sweep = await get(`sweep/${members}`, { attempt, ...this.#query }, signal);
      if (sweep.curves.length) await loadLibrary();
      signal.throwIfAborted();
      setText($("#sweep-notice"), sweep.notice);
      this.#drawPlot(sweep.curves, sweep.metrics, sweep.metric);
      this.#drawTable(sweep.columns, sweep.rows, sweep.curves.map(({ index }) => index), this.#query);
      $("#sweep-note").textContent = tally(sweep);
      if (sweep.behind) return 200;
      return UNFINISHED.some((state) => sweep.states[state]) ? 3000 : 15000;
    });
  }

  #drawMenu = whenChanged((metrics, metric) => {
    fill($("#sweep-metric"), ...metrics.map((name) => el("option", { value: name }, name))).value = metric;
  });

  #drawPlot = whenChanged((curves, metrics, metric) => {
    this.#curves = curves.map((curve, series) => ({ ...curve, series, name: `#${curve.index}` }));
    $("#sweep-curves").hidden = !curves.length;
    $("#sweep .plot").ariaLabel = `${metric} of ${plural(curves.length, "member")}`;
    this.#drawMenu(metrics, metric);
    this.redraw();
  });

  #drawTable = whenChanged((columns, rows, plotted, order) => {
    const onSort = (key) => this.#ask(resorted(order, key));
    const starts = (at) => (columns[at][0] === columns[at - 1]?.[0] ? {} : { class: "first" });
    const groups = Object.entries(GROUPS).map(([group, label]) => {
      const colspan = columns.filter(([each]) => each === group).length;
      return colspan && el("th", { scope: "colgroup", colspan, class: "first muted" }, label);
    });
    const headers = [
      sortableHeader("index", "#", order, onSort),
      sortableHeader("state", "State", order, onSort),
      ...columns.map((column, at) => sortableHeader(column.join(":"), column[1] || "value", order, onSort, starts(at))),
    ];
    const body = rows.map(({ index, state, message, cells }) => {
      const link = el("button", { type: "button", class: "link", "data-key": `member ${index}` }, String(index));
      const series = plotted.indexOf(index);
      const mark = series < 0 ? el("span", { class: "swatch" }, link) : swatch(series, link);
      const why = message && el("span", { class: "muted", title: message }, ` ${message}`);
      return el(
        "tr",
        { onclick: () => this.onChoose(index) },
        el("th", { scope: "row" }, mark),
        el("td", { class: "state", "data-state": state }, sentenceCase(state), why),
        ...cells.map((value, at) => el("td", starts(at), cell(value, columns[at][0]))),
      );
    });
    const head = [columns.length && el("tr", {}, el("td", { colspan: 2 }), ...groups), el("tr", {}, ...headers)];
    fillTable($("#sweep table"), head, body);
  });
}

function cell(value, group) {
  if (value === null) return "";
  if (group !== "argument" && isNotFinite(value)) return el("b", { class: "not-finite" }, value);
  return el("span", { title: value }, group === "argument" ? String(value) : number(value));
}

function tally({ states, rows, unmeasured }) {
  const total = Object.values(states).reduce((sum, count) => sum + count, 0);
  const counts = Object.entries(states).map(([state, count]) => `${count} ${sentenceCase(state).toLowerCase()}`);
  const notes = [
    counts.join(", "),
    rows.length < total && `showing the first ${rows.length} in this order`,
    unmeasured && `the metrics of the last ${unmeasured.toLocaleString()} are not read`,
  ];
  return notes.filter(Boolean).join(" · ");
}
