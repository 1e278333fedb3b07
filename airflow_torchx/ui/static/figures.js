// Live plots of one of a job's streams: a figure for each metric, with a curve for each replica.

import { Poller, get } from "./api.js";
import { el } from "./dom.js";
import { isNotFinite, plural } from "./format.js";
import { erasePlot, loadLibrary } from "./plot.js";

export class Figures {
  /** The replicas that are plotted, and a remark on what is left out. */
  replicas = [];
  note = "";
  /** Whether the server has answered for this job. */
  answered = false;
  #poller = new Poller((problem) => this.#report(problem));
  /** By metric: {figure, value, area, curves, drawn}. */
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

  /** `kind` has the `stream`, the `pause` between polls, and the `title`, `value` and `draw` of a metric. */
  constructor(grid, kind, onChange) {
    Object.assign(this, { grid, kind, onChange });
  }

  /** Plot a job's stream, with that of the replica that `source` names. */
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
      const { replicas, writers } = await get("metrics", { ...source, stream: this.kind.stream, ended: last }, signal);
      const files = Object.values(replicas);
      if (files.length) await loadLibrary();
      signal.throwIfAborted();
      const version = JSON.stringify(replicas);
      if (version !== shown) this.#update(replicas, source.replica);
      shown = version;
      this.#report(statusNote(files, writers));
      if (files.some(({ behind }) => behind)) return 100;
      return last ? undefined : this.kind.pause;
    });
  }

  close() {
    this.#poller.stop();
    this.#job = this.#key = undefined;
    this.#update({});
    this.#report("", false);
  }

  redraw() {
    for (const figure of this.#figures.values()) figure.drawn = false;
    this.#paint();
  }

  #report(note, answered = true) {
    Object.assign(this, { note, answered });
    this.onChange();
  }

  #update(replicas, chosen) {
    const files = Object.entries(replicas);
    const names = new Set(files.flatMap(([, { curves }]) => Object.keys(curves)));
    this.replicas = Object.keys(replicas);
    for (const [name, { figure, area }] of this.#figures) {
      if (names.has(name)) continue;
      this.#observer.unobserve(figure);
      erasePlot(area);
      figure.remove();
      this.#figures.delete(name);
    }
    for (const metric of names) {
      const figure = this.#figures.get(metric) ?? this.#addFigure(metric);
      figure.curves = files.flatMap(([name, { curves }], series) =>
        Object.hasOwn(curves, metric) ? [{ name, series, ...curves[metric] }] : [],
      );
      const { name, last, count } = figure.curves.find(({ name }) => name === chosen) ?? figure.curves[0];
      figure.value.textContent = this.kind.value(metric, last);
      figure.value.classList.toggle("not-finite", isNotFinite(last));
      figure.value.parentNode.title = `The last value of ${name}`;
      figure.area.ariaLabel = `${metric} of ${name}: ${plural(count, "point")}, and last ${last}`;
    }
    this.redraw();
  }

  #addFigure(metric) {
    const [value, area, title] = [el("b"), el("div", { class: "plot", role: "img" }), this.kind.title(metric)];
    const caption = el("figcaption", {}, el("span", { title }, title), el("small", {}, "last ", value));
    const figure = el("figure", {}, caption, area);
    this.grid.append(figure);
    this.#observer.observe(figure);
    return this.#figures.set(metric, { figure, value, area }).get(metric);
  }

  #paint() {
    for (const [metric, each] of this.#figures) {
      if (each.drawn || !this.#visible.has(each.figure)) continue;
      this.kind.draw(each.area, each.curves, metric);
      each.drawn = true;
    }
  }
}

function statusNote(files, writers) {
  const total = (field) => files.reduce((sum, file) => sum + file[field], 0);
  const notes = [
    total("behind") && `reading${total("size") ? `, ${Math.floor((100 * total("read")) / total("size"))}%` : ""}`,
    writers > files.length && `${files.length} of ${plural(writers, "replica")}`,
    total("skipped") && `${plural(total("skipped"), "broken line")} skipped`,
    total("truncated") && "some metrics are left out",
  ];
  return notes.filter(Boolean).join(" · ");
}
