// The dialog with the request that was sent to the scheduler. It is fetched when the reader asks for it.

import { Poller, get } from "./api.js";
import { $ } from "./dom.js";

const [dialog, text] = [$("#request"), $("#request pre")];
const poller = new Poller((problem) => (text.textContent = problem));

dialog.addEventListener("close", () => poller.stop());

export function showRequest(attempt) {
  text.textContent = "Loading…";
  dialog.showModal();
  poller.start(async (signal) => {
    const { request } = await get("request", { attempt }, signal);
    text.textContent = request ?? "No request is kept for this job.";
  });
}
