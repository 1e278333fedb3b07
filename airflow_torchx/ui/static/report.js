// The report's page: what the tasks' jobs used over a period, in total, by day and by task.

import { Poller, apiUrl, get } from "./api.js";
import { $, el, fill, setText } from "./dom.js";
import { amount, dateTime, money, orBlank, percent, plural, sentenceCase } from "./format.js";
import { airflowPath, openInAirflow } from "./navigate.js";
import { drawPlot, loadLibrary, seriesColour, swatch } from "./plot.js";
import { fillTable, resorted, sortableHeader } from "./table.js";
import { followTheme } from "./theme.js";

const count = (value) => value.toLocaleString();
const FIGURES = {
  runs: ["Runs", count],
  cpu_hours: ["CPU hours", amount],
  gpu_hours: ["GPU hours", amount],
  gpu_utilization: ["GPU use", percent],
  cost: ["Cost", money],
  queued_share: ["Time queued", percent],
  lost_share: ["Time lost", percent],
  failures: ["Failed jobs", count],
};
const MAX_RANKED = 7;

let report;
let order = { sort: "gpu_hours", descending: true };

const poller = new Poller((problem) => setText($("#notice"), problem));

function load() {
  const since = $("#since").value;
  $("#download").href = apiUrl("report", { since, format: "csv" });
  poller.start(async (signal) => {
    [report] = await Promise.all([get("report", { since }, signal), loadLibrary()]);
    signal.throwIfAborted();
    draw();
  });
}

function draw() {
  const { since, until, total, tasks, unreadable } = report;
  const [from, to] = [since, until].map((time) => dateTime(Date.parse(time) / 1000).slice(0, -3));
  setText($("#period"), `${from} to ${to}`);
  setText($("#notice"), unreadable && `${plural(unreadable, "task state")} cannot be read, so the report is incomplete.`);
  $("main").hidden = !tasks.length;
  $("#empty").hidden = Boolean(tasks.length);
  if (!tasks.length) return;
  const tiles = Object.entries(FIGURES).map(([key, [label, format]]) =>
    el("div", { class: "panel" }, el("dt", {}, label), el("dd", {}, orBlank(format, total[key]) || "–")),
  );
  fill($("#totals"), ...tiles);
  drawDays();
  drawRanking($("#kinds"), total.failures_by_kind, sentenceCase);
  drawRanking($("#hosts"), total.failures_by_host, String);
  drawTasks();
  const unmeasured = total.unmeasured_jobs && plural(total.unmeasured_jobs, "job");
  setText($("#left-out"), unmeasured && `Usage leaves out ${unmeasured}, unfinished or not measured.`);
}

function drawDays() {
  const { days, total, since, until } = report;
  const lost = (day) => day.lost_gpu_hours ?? 0;
  const parts = total.gpu_hours
    ? { Kept: (day) => day.gpu_hours - lost(day), "Lost to interruptions": lost }
    : { "CPU hours": (day) => day.cpu_hours };
  const bars = Object.entries(parts).map(([name, hours], series) => ({
    ...{ type: "bar", name, x: days.map(({ day }) => day), y: days.map(hours) },
    width: 0.7 * 86400e3,
    marker: { color: seriesColour(series) },
  }));
  $("#days-title").textContent = `${total.gpu_hours ? "GPU" : "CPU"} hours by day (UTC)`;
  fill($("#legend"), ...(total.gpu_hours ? Object.keys(parts).map((name, series) => swatch(series, name)) : []));
  const noon = (time, days) => new Date(Date.parse(time.slice(0, 10)) + days * 86400e3).toISOString();
  const ticks = Math.ceil((Date.parse(until) - Date.parse(since)) / 86400e3 / 8) * 86400e3;
  drawPlot($(".plot"), bars, {
    barmode: "stack",
    xaxis: { type: "date", tickformat: "%b %d", dtick: ticks, range: [noon(since, -0.5), noon(until, 0.5)] },
    yaxis: { exponentformat: "none", hoverformat: ",.3~r" },
    dragmode: false,
  });
}

function drawRanking(list, counts, label) {
  const ranked = Object.entries(counts ?? {}).sort(([, a], [, b]) => b - a);
  const rest = ranked.splice(MAX_RANKED);
  const rows = ranked.flatMap(([name, failures]) => {
    const bar = el("span");
    bar.style.width = `${(80 * failures) / ranked[0][1]}%`;
    return [el("dt", { title: name }, label(name)), el("dd", {}, bar, count(failures))];
  });
  fill(list, ...rows, !rows.length && el("dt", {}, "None"), rest.length && el("dt", {}, `and ${rest.length} more`));
}

function drawTasks() {
  const onSort = (key) => {
    order = resorted(order, key, key in FIGURES);
    drawTasks();
  };
  const headers = [
    sortableHeader("dag_id", "Dag", order, onSort),
    sortableHeader("task_id", "Task", order, onSort),
    ...Object.entries(FIGURES).map(([key, [label]]) => sortableHeader(key, label, order, onSort, { class: "number" })),
    el("th", { scope: "col" }, "Causes"),
  ];
  const rows = report.tasks.toSorted(inOrder).map((task) => {
    const kinds = Object.entries(task.failures_by_kind ?? {});
    const causes = kinds.map(([kind, failures]) => `${failures} ${sentenceCase(kind).toLowerCase()}`).join(", ");
    return el(
      "tr",
      {},
      el("td", {}, link(task.dag_id, "dags", task.dag_id)),
      el("td", {}, link(task.task_id, "dags", task.dag_id, "tasks", task.task_id)),
      ...Object.entries(FIGURES).map(([key, [, format]]) => el("td", { class: "number" }, orBlank(format, task[key]))),
      el("td", { class: "muted", title: causes }, causes),
    );
  });
  fillTable($("table"), [el("tr", {}, ...headers)], rows);
}

/** What was not measured comes last, either way. */
function inOrder({ [order.sort]: a }, { [order.sort]: b }) {
  if (a === null || b === null) return (a === null) - (b === null);
  return (typeof a === "string" ? a.localeCompare(b) : a - b) * (order.descending ? -1 : 1);
}

function link(text, ...parts) {
  const href = airflowPath(...parts);
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    openInAirflow(href);
  };
  return el("a", { class: "link", href, onclick }, text);
}

$("#since").addEventListener("change", load);
followTheme(() => report?.tasks.length && drawDays());
load();
