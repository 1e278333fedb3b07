// The timeline of the task's jobs and their events: starts, restarts, requeues and resubmits.

import { $, el, fill, whenChanged } from "./dom.js";
import { dateTime, sentenceCase } from "./format.js";

export const drawTimeline = whenChanged((jobs, task) => {
  const entries = jobs.flatMap((job, index) => jobEntries(job, jobs[index - 1], task));
  fill($("#timeline"), ...entries, task.cleared && entry("The task was cleared", { state: "NOT_STARTED" }));
});

function jobEntries(job, previous, task) {
  return [
    entry(opening(job, previous, task), { time: job.created, state: "SUBMITTED" }),
    ...job.events.map(({ time, text }) => entry(text, { time })),
    job.ended && entry(sentenceCase(job.state), { time: job.ended_at, state: job.state, detail: job.headline }),
  ];
}

function opening(job, previous, task) {
  if (task.only_watches) return `Watching ${job.scheduler_id ? `job ${job.scheduler_id}` : job.handle}`;
  const moved = previous && job.conn_id && job.conn_id !== previous.conn_id;
  const name = `${job.scheduler_id ? `job ${job.scheduler_id}` : "a job"}${moved ? ` on ${job.conn_id}` : ""}`;
  if (!job.submitted) return `${job.ended ? "Tried" : "Waiting"} to submit ${name}`;
  const retried = previous?.try_number && job.try_number && previous.try_number !== job.try_number;
  if (retried) return `Try ${job.try_number} submitted ${name}`;
  if (job.fallback > (previous?.fallback ?? 0)) return `Fallback ${job.fallback} submitted ${name}`;
  return `${previous ? "Resubmitted as" : "Submitted"} ${name}`;
}

function entry(text, { time, state, detail }) {
  return el(
    "li",
    state ? { "data-state": state } : {},
    state ? el("b", {}, text) : shortened(text),
    detail && shortened(detail),
    time && el("time", { class: "muted", datetime: new Date(time * 1000).toISOString() }, dateTime(time)),
  );
}

/** The column is narrow, so a deep path keeps only its last part. The tooltip has the whole text. */
const shortened = (text) => el("span", { title: text }, text.replace(/(?<=\s)(\/[^\s/]+){3,}(?=\/)/g, "…"));
