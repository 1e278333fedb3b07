// The page's entry point. It polls the overview, keeps the reader's selection, and passes both to the panels.

import { Poller, get } from "./api.js";
import { $, el, fill, setText, whenChanged } from "./dom.js";
import { replicaName, sentenceCase } from "./format.js";
import { Log } from "./log.js";
import { Metrics } from "./metrics.js";
import { drawReplicas, onReplicaChosen } from "./replicas.js";
import { drawRequest } from "./request.js";
import { drawFacts, drawFailure, drawSummary } from "./summary.js";
import { followTheme } from "./theme.js";
import { drawTimeline } from "./timeline.js";

const NOT_STARTED = [null, "scheduled", "queued", "up_for_retry", "restarting"];

/** The reader's selection. The default is the latest job, and its replica that failed first or else its first one. */
const chosen = { attempt: undefined, replica: undefined };
let overview;
let lastLive;

const poller = new Poller((problem) => {
  setText($("#notice"), problem);
  if (!overview) $("#empty").hidden = true;
});
const [log, metrics] = [new Log(), new Metrics()];

const drawAttempts = whenChanged((labels, attempt) => {
  fill($("#attempt"), ...labels.map((label, index) => el("option", { value: index }, label)));
  Object.assign($("#attempt"), { value: attempt, hidden: labels.length < 2 });
});
const drawReplicaMenu = whenChanged((names) => {
  fill($("#log-replica"), ...names.map((name) => el("option", { value: name }, name)));
  $("#log-replica").hidden = !names.length;
});

function chooseReplica(name) {
  chosen.replica = name;
  draw();
}

function refresh() {
  poller.start(async (signal) => {
    overview = await get("overview", { attempt: chosen.attempt }, signal);
    draw();
    const settled = overview.task_finished && (overview.job?.ended ?? true);
    return settled ? 10000 : 2000;
  });
}

function draw() {
  const { job, jobs, attempt, notice } = overview;
  setText($("#notice"), notice);
  $("main").hidden = !job;
  $("#empty").hidden = Boolean(job);
  if (!job) return drawEmpty(overview);
  drawSummary(job.state, job.reason, job.handle, job.scheduler_id, job.replicas.length, job.restarts);
  drawFailure(job.error, job.headline);
  drawAttempts(jobs.map(attemptLabel), attempt);
  drawTimeline(jobs);
  drawFacts({ Handle: job.handle, "Job folder": job.job_dir, Checkpoints: job.checkpoint_dir });
  drawRequest(job.handle, attempt);
  if (job.live) lastLive = job;
  // A running job has next to nothing in XCom, so through an outage its panels keep what they had.
  return drawReplica(!job.replicas.length && lastLive?.handle === job.handle ? lastLive : job, attempt);
}

function drawReplica(job, attempt) {
  const names = job.replicas.map(replicaName);
  const culprit = job.error?.role ? replicaName(job.error) : undefined;
  const replica = [chosen.replica, culprit, names[0]].find((name) => names.includes(name));
  drawReplicas(job.replicas, replica, culprit);
  drawReplicaMenu(names);
  if ($("#log-replica").value !== replica) $("#log-replica").value = replica;
  const queued = job.state === "PENDING" && job.replicas.every(({ host }) => !host);
  if (job.live && replica && !queued) {
    const source = { attempt, replica, stream: $("#log-stream").value };
    log.open(JSON.stringify([job.handle, source]), source, job.ended);
    metrics.open(job.handle, { attempt, replica }, job.ended);
  } else {
    log.showText(job.logs[replica], queued ? "No output yet" : undefined);
    metrics.close();
  }
}

function attemptLabel({ state }, index, jobs) {
  return `Attempt ${index + 1} of ${jobs.length}: ${sentenceCase(state)}`;
}

function drawEmpty({ task_state, task_finished }) {
  const [title, text] = NOT_STARTED.includes(task_state)
    ? ["This task has not started", "Its job will appear here as soon as it is submitted."]
    : task_finished
      ? ["This task submitted no TorchX job", "If it was meant to, the Logs tab says why it did not."]
      : ["No TorchX job yet", "If this task submits one, it will appear here."];
  setText($("#empty h1"), title);
  setText($("#empty p"), text);
  log.showText();
  metrics.close();
}

onReplicaChosen(chooseReplica);
$("#log-replica").addEventListener("change", ({ target }) => chooseReplica(target.value));
$("#log-stream").addEventListener("change", draw);
$("#attempt").addEventListener("change", ({ target }) => {
  const latest = target.selectedIndex === target.length - 1;
  Object.assign(chosen, { attempt: latest ? undefined : target.selectedIndex, replica: undefined });
  refresh();
});
followTheme(() => metrics.redraw());
refresh();
