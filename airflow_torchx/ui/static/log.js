// The log panel. It holds a few adjoining windows of one replica's log, wherever in the file the reader is.

import { Poller, apiUrl, get } from "./api.js";
import { $, el, fill, isPressed, setText } from "./dom.js";
import { bytes } from "./format.js";
import { Search, marked } from "./search.js";

const MAX_LINES = 4000;
const MAX_BYTES = 512 * 1024;

export class Log {
  #view = $("#log-view");
  #lines = $("#lines");
  #follow = $("#follow");
  #note = $("#log-note");
  #poller = new Poller((problem) => setText(this.#note, problem));
  #search = new Search((offset) => this.#jumpTo(offset));
  /** The route's parameters for this log; null while only XCom's lines are shown. */
  #source = null;
  #key;
  #ended = false;
  /** The windows on show, in order: {start, end, node}. */
  #windows = [];
  #scrollTop = 0;

  constructor() {
    this.#follow.addEventListener("click", () => (isPressed(this.#follow) ? this.#pause() : this.#tail()));
    $("#earlier").addEventListener("click", () => this.#extend("before"));
    $("#later").addEventListener("click", () => this.#extend("after"));
    this.#view.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.#view;
      const leftTheEnd = scrollTop < this.#scrollTop && scrollHeight - scrollTop - clientHeight > 24;
      this.#scrollTop = scrollTop;
      if (leftTheEnd && isPressed(this.#follow)) this.#pause();
    });
    new ResizeObserver(() => isPressed(this.#follow) && this.#scrollToEnd()).observe(this.#view);
  }

  /** Show a log from the cluster. `key` identifies it. */
  open(key, source, ended) {
    const resumed = this.#ended && !ended && isPressed(this.#follow);
    this.#ended = ended;
    if (this.#switchTo(key, source) || resumed) this.#tail();
  }

  /** Show the lines that XCom holds, or else why there are none. */
  showText(text = "", otherwise = "No log to show") {
    if (!this.#switchTo(`xcom:${text || otherwise}`, null)) return;
    this.#poller.stop();
    fill(this.#lines, text && el("div", {}, el("div", {}, text)));
    this.#scrollToEnd();
    setText(this.#note, text && "The last lines, as XCom holds them");
    setText($("#no-lines"), text ? "" : otherwise);
  }

  #switchTo(key, source) {
    if (key === this.#key) return false;
    [this.#key, this.#source] = [key, source];
    this.#clear();
    this.#search.reset(source);
    for (const control of [this.#follow, $("#log-stream")]) control.disabled = !source;
    $("#download").removeAttribute("href");
    return true;
  }

  #clear() {
    this.#windows = [];
    fill(this.#lines);
    fill($("#unfinished"));
    $("#earlier").hidden = $("#later").hidden = true;
  }

  #scrollToEnd() {
    this.#view.scrollTop = this.#view.scrollHeight;
    this.#scrollTop = this.#view.scrollTop;
  }

  #pause() {
    if (!this.#source) return;
    this.#poller.stop();
    this.#follow.setAttribute("aria-pressed", false);
    $("#later").hidden &&= this.#ended;
  }

  #tail() {
    this.#follow.setAttribute("aria-pressed", true);
    this.#poller.start(async (signal) => {
      const last = this.#ended; // If the job had ended before this read, no more output can follow.
      const offset = this.#windows.at(-1)?.end ?? 0;
      const window = await this.#fetch("newest", offset, signal);
      if (window.start !== offset) this.#clear();
      this.#add(window, "after");
      this.#scrollToEnd();
      return last ? undefined : 1500;
    });
  }

  #extend(side) {
    this.#pause();
    this.#poller.start(async (signal) => {
      const anchor = this.#windows.at(side === "before" ? 0 : -1);
      const window = await this.#fetch(side, (side === "before" ? anchor?.start : anchor?.end) ?? 0, signal);
      const top = anchor?.node.getBoundingClientRect().top;
      this.#add(window, side);
      if (anchor) this.#view.scrollTop += anchor.node.getBoundingClientRect().top - top;
      if (document.activeElement === document.body || document.activeElement.hidden) this.#view.focus();
    });
  }

  #jumpTo(offset) {
    this.#pause();
    this.#poller.start(async (signal) => {
      const [before, after] = await Promise.all(["before", "after"].map((side) => this.#fetch(side, offset, signal)));
      this.#clear();
      this.#add(after, "after");
      const line = this.#lines.firstChild?.firstChild ?? $("#unfinished");
      this.#add(before, "before");
      if (line.id !== "unfinished") line.classList.add("hit");
      this.#view.scrollTop = line.offsetTop - this.#view.clientHeight / 2;
    });
  }

  #fetch(side, offset, signal) {
    return get("log", { ...this.#source, side, offset }, signal);
  }

  #add({ lines, start, end, unfinished, size }, side) {
    const windows = this.#windows;
    if (lines.length || !windows.length) {
      const node = el("div", {}, ...lines.map((line) => el("div", {}, ...marked(line, this.#search.text))));
      windows[side === "before" ? "unshift" : "push"]({ start, end, node });
      this.#lines[side === "before" ? "prepend" : "append"](node);
    }
    const dropped = this.#dropFarFrom(side);
    if (side === "after" || dropped) $("#unfinished").textContent = side === "after" ? unfinished : "";
    const [first, last] = [windows[0].start, windows.at(-1).end];
    const whole = last >= size || Boolean($("#unfinished").textContent);
    $("#earlier").hidden = !first;
    $("#later").hidden = isPressed(this.#follow) || (whole && this.#ended);
    const part = first || !whole ? `Showing ${bytes(last - first)} of ` : "";
    setText(this.#note, part + bytes(size));
    if (size) $("#download").href = apiUrl("log/download", this.#source);
    setText($("#no-lines"), size ? "" : `No output${this.#ended ? "" : " yet"}`);
  }

  #dropFarFrom(side) {
    const windows = this.#windows;
    const count = windows.length;
    const lines = () => windows.reduce((sum, { node }) => sum + node.childElementCount, 0);
    while (windows.length > 2 && (lines() > MAX_LINES || windows.at(-1).end - windows[0].start > MAX_BYTES)) {
      windows[side === "before" ? "pop" : "shift"]().node.remove();
    }
    return windows.length < count;
  }
}
