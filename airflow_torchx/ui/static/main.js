// The tab's entry point. It polls the overview, keeps the reader's selection, and passes both to the panels.

import { Poller, get, task as address } from "./api.js";
import { $, el, fill, setText, whenChanged } from "./dom.js";
import { drawEmpty } from "./empty.js";
import { replicaName, sentenceCase } from "./format.js";
import { Log } from "./log.js";
import { Metrics } from "./metrics.js";
import { airflowPath, openInAirflow } from "./navigate.js";
import { drawFacts, drawResult, drawUsage } from "./outcome.js";
import { drawReplicas, onReplicaChosen } from "./replicas.js";
import { showRequest } from "./request.js";
import { drawFailure, drawProgress, drawReason, drawSummary } from "./summary.js";
import { Sweep } from "./sweep.js";
import { followTheme } from "./theme.js";
import { drawTimeline } from "./timeline.js";

/** The reader's selection. The default is the latest job, and its replica that failed first or else its first one. */
const chosen = { attempt: undefined, replica: undefined, item: undefined, view: "job" };
let overview;
let lastLive;

const poller = new Poller((problem) => {
  setText($("#notice"), problem);
  if (!overview) $("#empty").hidden = true;
});
const [log, metrics, sweep] = [new Log(), new Metrics(), new Sweep(openMember)];

const drawJobMenu = whenChanged((labels, attempt) => {
  fill($("#attempt"), ...labels.map((label, index) => el("option", { value: index }, label)));
  Object.assign($("#attempt"), { value: attempt, hidden: labels.length < 2 });
});
const drawReplicaMenu = whenChanged((names) => {
  fill($("#log-replica"), ...names.map((name) => el("option", { value: name }, name)));
  $("#log-replica").hidden = !names.length;
});

function select(changes) {
  Object.assign(chosen, changes);
  draw();
}

function openMember(index) {
  if (chosen.view === "items") return select({ view: "job", item: `item ${index}`, replica: `item ${index}` });
  if (String(index) === address.get("map_index")) return select({ view: "job" });
  const task = ["dags", address.get("dag_id"), "runs", address.get("run_id"), "tasks", address.get("task_id")];
  return openInAirflow(airflowPath(...task, "mapped", index, "plugin", "torchx"));
}

function refresh() {
  poller.start(async (signal) => {
    overview = await get("overview", { attempt: chosen.attempt }, signal);
    draw();
    const settled = overview.task.finished && (overview.job?.ended ?? true);
    return settled ? 10000 : 2000;
  });
}

function draw() {
  const { task, job, jobs, attempt, notice } = overview;
  const offered = { job: true, mapped: task.mapped && (job || /torchx/i.test(task.operator)), items: job?.progress };
  const view = offered[chosen.view] ? chosen.view : "job";
  $("#views").hidden = !offered.mapped && !offered.items;
  for (const button of $("#views").children) {
    Object.assign(button, { ariaPressed: button.value === view, hidden: !offered[button.value] });
  }
  setText($("#notice"), notice);
  $("#sweep").hidden = view === "job";
  $("main").hidden = view !== "job" || !job;
  $("#empty").hidden = view !== "job" || Boolean(job);
  $("#summary").hidden = !job;
  drawJobMenu(jobs.map(jobLabel), attempt);
  drawProgress(job?.progress);
  if (job) drawSummary(task, job);
  else drawEmpty(task, overview.refusal);
  if (view === "job") sweep.close();
  else sweep.open({ members: view, attempt });
  if (view === "job" && job) return drawJob(overview);
  log.showText();
  return metrics.close();
}

function drawJob({ task, job, jobs, attempt, usage }) {
  drawReason(job.state, job.reason, job.estimated_start);
  drawFailure(job.error, job.headline, job.state);
  drawResult(job.result, job.outputs);
  drawUsage(usage, jobs.length, job.memory_mb);
  drawTimeline(jobs, task);
  drawFacts({ Handle: job.handle, "Job folder": job.job_dir, Checkpoints: job.checkpoint_dir });
  if (job.live) lastLive = job;
  // A running job has next to nothing in XCom, so through an outage its panels keep what they had.
  drawReplica(!job.replicas.length && lastLive?.handle === job.handle ? lastLive : job, attempt);
}

function drawReplica(job, attempt) {
  const names = [...job.replicas.map(replicaName), job.live && chosen.item].filter(Boolean);
  const culprit = job.error?.role ? replicaName(job.error) : undefined;
  const replica = [chosen.replica, culprit, names[0]].find((name) => names.includes(name));
  drawReplicas(job.replicas, replica, culprit);
  drawReplicaMenu(names);
  if ($("#log-replica").value !== replica) $("#log-replica").value = replica;
  $("#log-stream").hidden = Boolean(replica) && replica === chosen.item; // An item has only one stream.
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

function jobLabel({ state, try_number, conn_id }, index, jobs) {
  const differ = (key) => new Set(jobs.map((job) => job[key]).filter(Boolean)).size > 1;
  const about = [differ("try_number") && try_number && `try ${try_number}`, differ("conn_id") && conn_id];
  return `${[`Job ${index + 1} of ${jobs.length}`, ...about].filter(Boolean).join(", ")}: ${sentenceCase(state)}`;
}

onReplicaChosen((replica) => select({ replica }));
$("#log-replica").addEventListener("change", ({ target }) => select({ replica: target.value }));
$("#log-stream").addEventListener("change", draw);
$("#views").addEventListener("click", ({ target }) => target.value && select({ view: target.value }));
$("#show-request").addEventListener("click", () => showRequest(overview.attempt));
$("#attempt").addEventListener("change", ({ target }) => {
  const latest = target.selectedIndex === target.length - 1;
  Object.assign(chosen, { attempt: latest ? undefined : target.selectedIndex, replica: undefined, item: undefined });
  refresh();
});
followTheme(() => {
  metrics.redraw();
  sweep.redraw();
});
refresh();
