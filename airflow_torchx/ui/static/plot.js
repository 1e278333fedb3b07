// Draws one plot with Plotly, in the page's colours.

import { el } from "./dom.js";
import { token } from "./theme.js";

// These stay apart for colour-blind readers, on a light background and on a dark one.
const SERIES = ["#3b82f6", "#e08a00", "#14a38b", "#cc6fb0"];

const CONFIG = { displayModeBar: false, showTips: false };

let library;

const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.clientWidth) window.Plotly.Plots.resize(target);
});

export const seriesColour = (series) => SERIES[series % SERIES.length];

/** The library is large, so only a job that has metrics loads it. */
export function loadLibrary() {
  return (library ??= new Promise((onload, reject) => {
    const onerror = () => {
      library = undefined;
      reject(new Error("The plotting library did not load."));
    };
    document.head.append(el("script", { src: "plotly.js", onload, onerror }));
  }));
}

export function drawPlot(area, traces, logScale) {
  const [text, rule, panel] = ["fg-muted", "border", "bg-panel"].map((name) => rgb(token(`colors-${name}`)));
  const axis = { gridcolor: rule, zeroline: false, automargin: true, exponentformat: "SI", ticklabelstandoff: 4 };
  const layout = {
    margin: { l: 8, r: 8, t: 4, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: token("fonts-body"), size: 11, color: text },
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: panel, bordercolor: rule },
    xaxis: { ...axis, showgrid: false, nticks: 6, spikecolor: text, spikethickness: -2 },
    yaxis: { ...axis, type: logScale ? "log" : "linear", nticks: 5, exponentformat: "e", minorloglabels: "complete" },
    uirevision: String(logScale), // New points leave the reader's zoom alone.
  };
  window.Plotly.react(area, traces.map(line).reverse(), layout, CONFIG);
  resizing.observe(area);
}

export function erasePlot(area) {
  resizing.unobserve(area);
  window.Plotly.purge(area);
}

function line({ replica, series, x, y }) {
  // After a restart the steps go back. A null breaks the line there.
  const withGaps = (values) => values.flatMap((value, at) => (x[at] < x[at - 1] ? [null, value] : [value]));
  return {
    x: withGaps(x),
    y: withGaps(y),
    // Plotly reads some markup in a name.
    name: replica.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`),
    mode: x.length < 20 ? "lines+markers" : "lines",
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
