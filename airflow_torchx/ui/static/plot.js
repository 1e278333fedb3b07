// Draws one plot with Plotly, in the page's colours.

import { el } from "./dom.js";
import { token } from "./theme.js";

// These stay apart on a light background and on a dark one, and the first four for colour-blind readers too.
const SERIES = ["#3b82f6", "#e08a00", "#14a38b", "#cc6fb0", "#8b5cf6", "#84a313", "#0eb5d9", "#a1785a"];

const CONFIG = { displayModeBar: false, showTips: false };

let library;

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.clientWidth) window.Plotly.Plots.resize(target);
});

export const seriesColour = (series) => SERIES[series % SERIES.length];

export const themeColour = (name) => rgb(token(`colors-${name}`));

export function swatch(series, ...children) {
  const entry = el("span", { class: "swatch" }, ...children);
  entry.style.setProperty("--series", seriesColour(series));
  return entry;
}

/** The library is large, so only a page that has something to plot loads it. */
export function loadLibrary() {
  return (library ??= new Promise((onload, reject) => {
    const onerror = () => {
      library = undefined;
      reject(new Error("The plotting library did not load."));
    };
    document.head.append(el("script", { src: "plotly.js", onload, onerror }));
  }));
}

/** Draw Plotly's traces. `xaxis`, `yaxis` and the rest add to the layout that all plots share. */
export function drawPlot(area, traces, { xaxis, yaxis, ...rest }) {
  const [text, rule, panel] = ["fg-muted", "border", "bg-panel"].map(themeColour);
  const axis = { gridcolor: rule, zeroline: false, automargin: true, exponentformat: "SI", ticklabelstandoff: 4 };
  const layout = {
    margin: { l: 8, r: 8, t: 4, b: 8 },
    minreducedheight: 20,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: token("fonts-body"), size: 11, color: text },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: panel, bordercolor: rule },
    xaxis: { ...axis, showgrid: false, nticks: 5, tickangle: 0, spikecolor: text, spikethickness: -2, ...xaxis },
    yaxis: { ...axis, nticks: 5, exponentformat: "e", minorloglabels: "complete", ...yaxis },
    ...rest,
  };
  window.Plotly.react(area, traces, layout, CONFIG);
  resizing.observe(area);
}

/** Draw curves, each `{name, series, x, y, gaps}`. A dotted line marks where one stopped being finite. */
export function drawCurves(area, curves, { logScale = false, xaxis, yaxis } = {}) {
  const gaps = curves.flatMap(({ gaps, series }) => gaps.map(([x, text]) => ({ x, text, series })));
  const top = { yref: "paper", y: 1, yanchor: "top", xanchor: "right", showarrow: false };
  drawPlot(area, curves.map(line).reverse(), {
    xaxis,
    yaxis: { type: logScale ? "log" : "linear", ...yaxis },
    shapes: gaps.map(({ x, series }) => ({
      ...{ type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1 },
      line: { color: seriesColour(series), width: 1.5, dash: "dot" },
    })),
    annotations: gaps.slice(0, 1).map(({ x, text }) => ({ ...top, x, text, font: { color: themeColour("fg-error") } })),
    uirevision: String(logScale), // New points leave the reader's zoom alone.
  });
}

export function erasePlot(area) {
  resizing.unobserve(area);
  window.Plotly?.purge(area);
}

function line({ name, series, x, y, gaps }) {
  // A null breaks the line: where the steps go back after a restart, and where values were not finite.
  const breaks = (at) => x[at] < x[at - 1] || gaps.some(([step]) => x[at - 1] < step && step < x[at]);
  const withBreaks = (values) => values.flatMap((value, at) => (breaks(at) ? [null, value] : [value]));
  return {
    x: withBreaks(x),
    y: withBreaks(y),
    // Plotly reads some markup in a name.
    name: name.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`),
    mode: x.length < 20 ? "lines+markers" : "lines",
    marker: { size: 4 },
    line: { color: seriesColour(series), width: 1.5 },
  };
}

/** Airflow's colours are in oklch, which older releases of Plotly cannot read. */
function rgb(colour) {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  canvas.fillStyle = colour;
  canvas.fillRect(0, 0, 1, 1);
  return `rgb(${canvas.getImageData(0, 0, 1, 1).data.slice(0, 3).join()})`;
}
