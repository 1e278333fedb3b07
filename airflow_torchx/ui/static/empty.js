// What the tab says of a task that has no job.

import { $, setText } from "./dom.js";

const NOT_STARTED = [null, "scheduled", "queued", "up_for_retry", "restarting"];

export function drawEmpty(task, refusal) {
  const [title, text] = explain(task);
  setText($("#empty h1"), title);
  setText($("#empty p"), refusal ?? text);
}

function explain({ state, finished, operator, has_run }) {
  // A subclass may have any name, so this must also be true of one.
  if (!/torchx/i.test(operator)) {
    const who = "Only TorchXOperator, TorchXSensor, their subclasses and @task.torchx have one.";
    return ["This task has no TorchX job", `Its operator is ${operator}. ${who}`];
  }
  const sensor = /sensor/i.test(operator);
  if (state === "upstream_failed") return ["This task did not run", "A task that it depends on has failed."];
  if (finished && !has_run) return ["This task did not run", `Its state was set to ${state} before it started.`];
  if (NOT_STARTED.includes(state)) {
    const title = has_run ? "This task is waiting to run again" : "This task has not started";
    return [title, `Its job will appear here as soon as it is ${sensor ? "found" : "submitted"}.`];
  }
  if (!finished) return ["No job yet", `The task is ${sensor ? "looking for" : "preparing"} its job.`];
  return [sensor ? "This sensor watched no job" : "This task submitted no job", "The Logs tab says why."];
}
