// Links from the framed pages into Airflow's own.

const airflow = window.frameElement ? window.parent : null;

/** The full path of one of Airflow's pages, such as `dags/my_dag`. */
export const airflowPath = (...parts) => new URL(`../${parts.map(encodeURIComponent).join("/")}`, location).pathname;

/** The frame may not navigate Airflow's page, so this asks Airflow's router to. */
export function openInAirflow(path) {
  if (!airflow) return location.assign(path);
  airflow.history.pushState(null, "", path);
  return airflow.dispatchEvent(new airflow.PopStateEvent("popstate"));
}
