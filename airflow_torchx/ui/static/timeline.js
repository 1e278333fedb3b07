// The timeline of the task's jobs and their events: starts, restarts, requeues and resubmits.

import { $, el, fill, whenChanged } from "./dom.js";
import { dateTime, sentenceCase } from "./format.js";

export const drawTimeline = whenChanged((jobs) => {
  const list = $("#timeline");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 8;
  fill(list, ...jobs.flatMap((job, index) => jobEntries(job, jobs[index - 1])));
  if (atEnd) list.scrollTop = list.scrollHeight;
});

function jobEntries(job, previous) {
  const name = job.scheduler_id ? `job ${job.scheduler_id}` : "a job";
  const retried = previous?.try_number && job.try_number && previous.try_number !== job.try_number;
  const opening = retried ? `Try ${job.try_number} submitted` : previous ? "Resubmitted as" : "Submitted";
  return [
    entry(`${opening} ${name}`, { time: job.created, state: "SUBMITTED" }),
    ...job.events.map(({ time, text }) => entry(text, { time })),
    job.ended && entry(sentenceCase(job.state), { state: job.state, detail: job.headline }),
  ];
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
