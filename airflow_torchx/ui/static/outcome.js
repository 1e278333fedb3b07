// The panels with the job's result and outputs, what the task's jobs used, and where the job's files are.

import { $, fillFacts, setText, whenChanged } from "./dom.js";
import { amount, duration, memory, money, orBlank, percent, plural } from "./format.js";

export const drawResult = whenChanged((result, outputs) => {
  setText($("#result pre"), result);
  const addresses = fillFacts($("#outputs"), outputs);
  $("#result").hidden = !result && !addresses.childElementCount;
});

export const drawUsage = whenChanged((usage, jobs, memoryLimit) => {
  const hours = (count, share) => count && `${amount(count)}${orBlank((used) => `, ${percent(used)} used`, share)}`;
  const limit = memoryLimit ? ` of ${memory(memoryLimit)}` : "";
  const facts = fillFacts($("#usage dl"), {
    Queued: orBlank(duration, usage.queued_seconds),
    Ran: orBlank(duration, usage.run_seconds),
    Lost: usage.lost_seconds && duration(usage.lost_seconds),
    "CPU hours": hours(usage.cpu_hours, usage.cpu_utilization),
    "GPU hours": hours(usage.gpu_hours, usage.gpu_utilization),
    "Peak memory": orBlank((peak) => memory(peak) + limit, usage.peak_memory_mb),
    "Peak GPU memory": orBlank(memory, usage.peak_gpu_memory_mb),
    Cost: orBlank(money, usage.cost),
  });
  const measured = facts.childElementCount > 0;
  setText($("#usage .muted"), measured ? jobs > 1 && `over ${plural(jobs, "job")}` : "not measured");
});

export const drawFacts = whenChanged((facts) => fillFacts($("#facts"), facts));
