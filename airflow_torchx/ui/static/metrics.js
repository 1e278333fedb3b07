// The panel with live plots: of the job's own metrics, or of the CPU, memory and GPUs that its replicas use.

import { $, fill, isPressed, whenChanged } from "./dom.js";
import { Figures } from "./figures.js";
import { amount, dateTime, memory, number } from "./format.js";
import { drawCurves, swatch } from "./plot.js";

const RESOURCES = {
  cpu: { title: "CPU", value: (cores) => `${amount(cores)} cores` },
  memory_mb: { title: "Memory", value: memory },
  gpu: { title: "GPU", value: (use) => `${Math.round(use)}%`, yaxis: { range: [0, 105], ticksuffix: "%" } },
  gpu_memory_mb: { title: "GPU memory", value: memory },
};
// A job can write to its usage file too.
const resource = (name) => (Object.hasOwn(RESOURCES, name) ? RESOURCES[name] : { title: name, value: number });

const METRICS = {
  stream: "metrics",
  pause: 2000,
  title: (name) => name,
  value: (name, value) => number(value),
  draw: (area, curves) => drawCurves(area, curves, { logScale: isPressed($("#log-scale")) }),
};
const USAGE = {
  stream: "usage",
  pause: 5000,
  title: (name) => resource(name).title,
  value: (name, value) => resource(name).value(value),
  draw(area, curves, name) {
    const isMemory = name.endsWith("_mb");
    const scale = isMemory && curves.some(({ y }) => Math.max(...y) >= 1024) ? 1024 : 1;
    const ticksuffix = isMemory ? (scale > 1 ? " GB" : " MB") : "";
    const overTime = curves.map((each) => ({ ...each, x: each.x.map(dateTime), y: each.y.map((y) => y / scale) }));
    drawCurves(area, overTime, {
      xaxis: { nticks: 3, tickformatstops: TIME_FORMATS },
      yaxis: { rangemode: "tozero", exponentformat: "none", ticksuffix, ...resource(name).yaxis },
    });
  },
};
const TIME_FORMATS = [
  { dtickrange: [null, 59e3], value: "%H:%M:%S" },
  { dtickrange: [59e3, 86e6], value: "%H:%M" },
  { dtickrange: [86e6, null], value: "%b %d" },
];

const drawLegend = whenChanged((replicas) => fill($("#legend"), ...replicas.map((name, at) => swatch(at, name))));

export class Metrics {
  #views = {
    metrics: new Figures($("#plots"), METRICS, () => this.#show()),
    usage: new Figures($("#usage-plots"), USAGE, () => this.#show()),
  };
  #chosen = "metrics";

  constructor() {
    for (const name of Object.keys(this.#views)) {
      $(`#show-${name}`).addEventListener("click", () => {
        this.#chosen = name;
        this.#show();
      });
    }
    for (const button of [$("#log-scale"), $("#expand")]) {
      button.addEventListener("click", () => {
        button.ariaPressed = !isPressed(button);
        this.redraw();
      });
    }
  }

  open(job, source, ended) {
    for (const view of Object.values(this.#views)) view.open(job, source, ended);
  }

  close() {
    for (const view of Object.values(this.#views)) view.close();
  }

  redraw() {
    for (const view of Object.values(this.#views)) view.redraw();
  }

  #show() {
    const views = this.#views;
    const shown = [this.#chosen, "metrics", "usage"].find((name) => views[name].replicas.length);
    $("#metrics").hidden = !shown || !views.metrics.answered;
    if (!shown) return;
    for (const [name, view] of Object.entries(views)) {
      view.grid.hidden = name !== shown;
      Object.assign($(`#show-${name}`), { ariaPressed: name === shown, hidden: !view.replicas.length });
    }
    $("#log-scale").hidden = shown !== "metrics";
    $("#metrics-note").textContent = views[shown].note;
    drawLegend(views[shown].replicas);
  }
}
