// The panel with the request that was sent to the scheduler. It is fetched when the reader opens the panel.

import { Poller, get } from "./api.js";
import { $, whenChanged } from "./dom.js";

const [panel, text] = [$("#request"), $("#request pre")];
const poller = new Poller((problem) => (text.textContent = problem));

export const drawRequest = whenChanged((handle, attempt) => {
  panel.ontoggle = () => load(attempt);
  load(attempt);
});

function load(attempt) {
  if (!panel.open) return poller.stop();
  text.textContent = "Loading…";
  return poller.start(async (signal) => {
    const { request } = await get("request", { attempt }, signal);
    text.textContent = request ?? "No request is kept for this job.";
  });
}
