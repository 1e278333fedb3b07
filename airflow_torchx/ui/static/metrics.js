// Live plots of TORCHX_METRICS_FILE: one for each metric, with a curve for each replica.

import { Poller, get } from "./api.js";
import { $, el, fill, isPressed } from "./dom.js";
import { number, plural } from "./format.js";
import { drawPlot, erasePlot, loadLibrary, seriesColour } from "./plot.js";

export class Metrics {
  #panel = $("#metrics");
  #note = $("#metrics-note");
  #logScale = $("#log-scale");
  #poller = new Poller((problem) => (this.#note.textContent = problem));
  /** By metric: {figure, value, area, traces, drawn}. */
  #figures = new Map();
  #visible = new WeakSet();
  #job;
  #key;
  #ended = false;

  // Plots are costly, so those out of sight wait until they are scrolled to.
  #observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) this.#visible[isIntersecting ? "add" : "delete"](target);
    this.#paint();
  });

  constructor() {
    this.#logScale.addEventListener("click", () => {
      this.#logScale.setAttribute("aria-pressed", !isPressed(this.#logScale));
      this.redraw();
    });
  }

  /** Plot a job's metrics, among them those of the replica that `source` names. */
  open(job, source, ended) {
    const key = JSON.stringify([job, source]);
    const unchanged = key === this.#key && (ended || !this.#ended);
    this.#ended = ended;
    if (unchanged) return;
    if (job !== this.#job) this.close();
    [this.#job, this.#key] = [job, key];
    let shown;
    this.#poller.start(async (signal) => {
      const last = this.#ended;
      const { replicas, writers } = await get("metrics", { ...source, ended: last }, signal);
      const files = Object.values(replicas);
      if (files.length) await loadLibrary();
      signal.throwIfAborted();
      const version = String(files.map(({ read }) => read));
      if (version !== shown) this.#update(replicas, source.replica);
      shown = version;
      this.#note.textContent = statusNote(files, writers);
      if (files.some(({ behind }) => behind)) return 100;
      return last ? undefined : 2000;
    });
  }

  close() {
    this.#poller.stop();
    this.#job = this.#key = undefined;
    this.#update({});
  }

  redraw() {
    for (const figure of this.#figures.values()) figure.drawn = false;
    this.#paint();
  }

  #update(replicas, chosen) {
    const files = Object.entries(replicas);
    const names = new Set(files.flatMap(([, { curves }]) => Object.keys(curves)));
    this.#panel.hidden = !files.length;
    for (const [name, { figure, area }] of this.#figures) {
      if (names.has(name)) continue;
      this.#observer.unobserve(figure);
      erasePlot(area);
      figure.remove();
      this.#figures.delete(name);
    }
    for (const name of names) {
      const figure = this.#figures.get(name) ?? this.#addFigure(name);
      figure.traces = files.flatMap(([replica, { curves }], series) =>
        Object.hasOwn(curves, name) ? [{ replica, series, ...curves[name] }] : [],
      );
      const { x, y, count } = figure.traces.find(({ replica }) => replica === chosen) ?? figure.traces[0];
      figure.value.textContent = number(y.at(-1));
      figure.area.ariaLabel = `${name}: ${plural(count, "point")}, from ${y[0]} to ${y.at(-1)} at step ${x.at(-1)}`;
    }
    fill($("#legend"), ...files.map(([replica], series) => legendEntry(replica, series)));
    this.redraw();
  }

  #addFigure(name) {
    const [value, area] = [el("b"), el("div", { class: "plot", role: "img" })];
    const figure = el("figure", {}, el("figcaption", {}, el("span", { title: name }, name), value), area);
    $("#plots").append(figure);
    this.#observer.observe(figure);
    return this.#figures.set(name, { figure, value, area }).get(name);
  }

  #paint() {
    for (const each of this.#figures.values()) {
      if (each.drawn || !this.#visible.has(each.figure)) continue;
      drawPlot(each.area, each.traces, isPressed(this.#logScale));
      each.drawn = true;
    }
  }
}

function legendEntry(replica, series) {
  const entry = el("span", {}, replica);
  entry.style.setProperty("--state", seriesColour(series));
  return entry;
}

function statusNote(files, writers) {
  const total = (field) => files.reduce((sum, file) => sum + file[field], 0);
  const notes = [
    total("behind") && `reading, ${Math.floor((100 * total("read")) / total("size"))}%`,
    writers > files.length && `${files.length} of ${plural(writers, "replica")}`,
    total("skipped") && `${plural(total("skipped"), "broken or non-finite line")} skipped`,
    total("truncated") && "some metrics are left out",
  ];
  return notes.filter(Boolean).join(" · ");
}
