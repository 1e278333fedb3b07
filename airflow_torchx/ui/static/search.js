// The log's search box. The server searches the whole log, one part in each request.

import { Poller, get } from "./api.js";
import { $, arrowKeys, choose, el, fill } from "./dom.js";
import { plural } from "./format.js";

const MATCHES_AT_A_TIME = 200;

/** Return a line as text nodes, with the first occurrence of `text` marked. */
export function marked(line, text) {
  const at = text ? line.toLowerCase().indexOf(text.toLowerCase()) : -1;
  if (at < 0) return [line];
  return [line.slice(0, at), el("mark", {}, line.slice(at, at + text.length)), line.slice(at + text.length)];
}

export class Search {
  text = "";
  #input = $("#search input");
  #list = $("#matches");
  #note = $("#found-note");
  #more = $("#found-more");
  #poller = new Poller((problem) => (this.#note.textContent = problem));
  #source;
  #offset = 0;
  #onChoose;

  constructor(onChoose) {
    this.#onChoose = onChoose;
    arrowKeys(this.#list);
    $("#search").addEventListener("submit", (event) => {
      event.preventDefault();
      this.reset(this.#source);
    });
    this.#input.addEventListener("input", () => this.#input.value || this.reset(this.#source));
    this.#more.addEventListener("click", () => this.#findMore());
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === this.#input) return;
      event.preventDefault();
      this.#input.focus();
    });
  }

  /** Start again, in this log, with what the box holds. */
  reset(source) {
    this.#poller.stop();
    [this.#source, this.#offset, this.text] = [source, 0, source ? this.#input.value : ""];
    this.#input.disabled = !source;
    $("#found").hidden = !this.text;
    fill(this.#list);
    if (this.text) this.#findMore();
  }

  #findMore() {
    const enough = this.#list.childElementCount + MATCHES_AT_A_TIME;
    this.#more.hidden = true;
    this.#note.textContent = "Searching…";
    this.#poller.start(async (signal) => {
      const query = { ...this.#source, text: this.text, offset: this.#offset };
      const { matches, end, size } = await get("log/search", query, signal);
      this.#offset = end;
      this.#list.append(...matches.map((match) => this.#option(match)));
      choose(this.#list, this.#list.querySelector("[aria-selected=true]"));
      const count = this.#list.childElementCount;
      const extent = end < size ? `the first ${Math.floor((100 * end) / size)}% of the log` : "the whole log";
      this.#note.textContent = `${plural(count, "matching line")} in ${extent}`;
      this.#more.hidden = end >= size || count < enough;
      return end < size && count < enough ? 50 : undefined;
    });
  }

  #option({ offset, line }) {
    const onclick = ({ currentTarget }) => {
      choose(this.#list, currentTarget);
      this.#onChoose(offset);
    };
    return el("div", { role: "option", onclick }, ...marked(line, this.text));
  }
}
