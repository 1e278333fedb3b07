// Requests to the API server. The tab's are about the task instance that its URL names.

export const task = new URLSearchParams(location.search);
// Airflow leaves the placeholder as it is for a task that is not mapped.
if (!/^\d+$/.test(task.get("map_index"))) task.delete("map_index");

const AUTH_ERRORS = {
  401: "Your Airflow session has ended. Reload the page to sign in.",
  403: "You may not read the logs of this job's Dag.",
};

export function apiUrl(route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  return `api/${route}?${new URLSearchParams([...task, ...given])}`;
}

/** Return a route's JSON, or throw an error whose message is fit to show. */
export async function get(route, query, signal) {
  const reply = await fetch(apiUrl(route, query), { signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("Airflow's API server does not answer.");
  });
  if (reply.ok) return reply.json();
  const { detail } = await reply.json().catch(() => ({}));
  throw new Error(AUTH_ERRORS[reply.status] ?? (typeof detail === "string" ? detail : `Error ${reply.status}.`));
}

/** Runs one chain of requests at a time. Starting another aborts the last, so a late answer is never drawn. */
export class Poller {
  #controller;

  constructor(onError) {
    this.onError = onError;
  }

  /** Call `step(signal)` now, and again after the milliseconds that it returns, until it returns none. */
  async start(step) {
    this.stop();
    const { signal } = (this.#controller = new AbortController());
    while (!signal.aborted) {
      const pause = await step(signal).catch((error) => {
        if (!signal.aborted) this.onError(error.message);
        return 5000;
      });
      if (pause === undefined) return;
      await new Promise((resume) => setTimeout(resume, pause));
      // A tab in the background costs the cluster nothing.
      if (document.hidden) await new Promise((resume) => addEventListener("visibilitychange", resume, { once: true }));
    }
  }

  stop() {
    this.#controller?.abort();
  }
}
