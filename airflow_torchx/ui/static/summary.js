// The summary: the job's state, why it is pending or failed, and its folders.

import { $, el, fill, whenChanged } from "./dom.js";
import { plural, replicaName, sentenceCase } from "./format.js";

export const drawSummary = whenChanged((state, reason, handle, schedulerId, replicas, restarts) => {
  const parts = [replicas && plural(replicas, "replica"), restarts && plural(restarts, "restart")];
  fill(
    $("#summary"),
    el("span", { class: "badge", "data-state": state }, sentenceCase(state)),
    el("h1", {}, `${schedulerName(handle)} job ${schedulerId ?? ""}`),
    el("span", { class: "muted" }, parts.filter(Boolean).join(" · ")),
  );
  fill($("#reason"), state === "PENDING" && el("b", {}, "Why it waits: "), reason).hidden = !reason;
});

export const drawFailure = whenChanged((error, headline) => {
  const panel = $("#failure");
  panel.hidden = !error;
  if (!error) return;
  const rest = error.message.split("\n").slice(1).join("\n");
  const detail = error.traceback || rest;
  const trace = detail && el("pre", { class: "code", tabindex: 0, "aria-label": "Traceback" }, detail);
  const about = [
    error.kind === "application" ? "The program failed" : sentenceCase(error.kind),
    error.role && `first in ${replicaName(error)}`,
    error.exit_code !== null && `exit code ${error.exit_code}`,
  ];
  panel.dataset.kind = error.kind;
  fill(panel, el("h2", {}, headline), el("p", { class: "muted" }, about.filter(Boolean).join(" · ")), trace);
  if (trace) trace.scrollTop = trace.scrollHeight; // The frame that raised is the last.
});

export const drawFacts = whenChanged((facts) => {
  const known = Object.entries(facts).filter(([, value]) => value);
  fill($("#facts"), ...known.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
});

function schedulerName(handle) {
  const [scheduler] = handle.split(":");
  return scheduler === "lsf" ? "LSF" : sentenceCase(scheduler);
}
