// The summary: the job's state, why it waits or failed, and the progress of its items.

import { $, el, fill, whenChanged } from "./dom.js";
import { dateTime, duration, orBlank, plural, replicaName, sentenceCase } from "./format.js";

const PROGRESS = { done: "SUCCEEDED", running: "RUNNING", failed: "FAILED", waiting: "PENDING" };

const drawHeader = whenChanged((state, title, ...remarks) => {
  fill(
    $("#summary"),
    el("span", { class: "badge", "data-state": state }, sentenceCase(state)),
    el("h1", {}, title),
    el("span", { class: "muted" }, remarks.filter(Boolean).join(" · ")),
  );
});

export function drawSummary(task, { state, handle, scheduler_id, conn_id, replicas, restarts }) {
  const name = `${schedulerName(handle)} job ${scheduler_id ?? ""}`.trim();
  if (task.cleared) {
    const earlier = `Below is ${name} (${sentenceCase(state).toLowerCase()}), from before the clear`;
    return drawHeader(task.finished ? "NO_NEW_JOB" : "NOT_STARTED", "The task was cleared", earlier);
  }
  const counts = [replicas.length && plural(replicas.length, "replica"), restarts && plural(restarts, "restart")];
  return drawHeader(state, name, conn_id && `on ${conn_id}`, ...counts);
}

export const drawReason = whenChanged((state, reason, estimatedStart) => {
  const estimate = estimatedStart && el("span", { class: "muted" }, `Expected to start at ${dateTime(estimatedStart)}`);
  const why = reason && el("span", {}, state === "PENDING" && el("b", {}, "Why it waits: "), reason);
  fill($("#reason"), why, estimate).hidden = !why && !estimate;
});

export const drawFailure = whenChanged((error, headline, state) => {
  const panel = $("#failure");
  panel.hidden = !error;
  if (!error) return;
  const detail = error.traceback || error.message.split("\n").slice(1).join("\n");
  const about = [
    error.kind === "application" ? "The program failed" : sentenceCase(state === "TIMED_OUT" ? state : error.kind),
    error.role && `first in ${replicaName(error)}`,
    error.exit_code !== null && `exit code ${error.exit_code}`,
  ];
  const trace = el("pre", { class: "code", tabindex: 0, "aria-label": "Traceback", hidden: "" }, detail);
  const onclick = ({ target }) => {
    trace.hidden = !trace.hidden;
    target.ariaExpanded = !trace.hidden;
    trace.scrollTop = trace.scrollHeight; // The frame that raised is the last.
  };
  const toggle = el("button", { type: "button", class: "link", "aria-expanded": false, onclick }, "Traceback");
  panel.dataset.state = state;
  fill(
    panel,
    el("h2", {}, headline),
    error.hint && el("p", { id: "hint" }, el("b", {}, "What to do: "), error.hint),
    el("p", { class: "muted" }, about.filter(Boolean).join(" · "), detail && toggle),
    detail && trace,
  );
});

export const drawProgress = whenChanged((progress) => {
  $("#progress").hidden = !progress;
  if (!progress) return;
  const parts = Object.entries(PROGRESS).map(([name, state]) => {
    const part = el("span", { "data-state": state });
    part.style.flexGrow = progress[name];
    return part;
  });
  const counts = Object.keys(PROGRESS).map((name) => `${progress[name].toLocaleString()} ${name}`);
  const left = orBlank((seconds) => ` · about ${duration(Math.max(seconds, 1))} left`, progress.seconds_left);
  fill($("#progress"), el("div", { class: "meter grow" }, ...parts), el("span", {}, counts.join(", ") + left));
});

function schedulerName(handle) {
  const [scheduler] = handle.split(":");
  return scheduler === "lsf" ? "LSF" : sentenceCase(scheduler);
}
