// What the scheduler was sent. It is fetched when the reader opens it.

import { Poller, get } from "./api.js";
import { $ } from "./dom.js";

export class Request {
  #panel = $("#request");
  #text = $("#request pre");
  #poller = new Poller((problem) => (this.#text.textContent = problem));
  #key;
  #source;

  constructor() {
    this.#panel.addEventListener("toggle", () => this.#load());
  }

  open(key, source) {
    this.#source = source;
    if (key === this.#key) return;
    this.#key = key;
    this.#load();
  }

  #load() {
    if (!this.#panel.open) return this.#poller.stop();
    this.#text.textContent = "Loading…";
    return this.#poller.start(async (signal) => {
      const { request } = await get("request", this.#source, signal);
      this.#text.textContent = request ?? "No request is kept for this job.";
    });
  }
}
