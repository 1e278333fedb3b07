// Formats numbers, times and states for people.

export const plural = (count, one, many = `${one}s`) => `${count.toLocaleString()} ${count === 1 ? one : many}`;

/** "OUT_OF_MEMORY" as "Out of memory". */
export const sentenceCase = (name) => name[0].toUpperCase() + name.slice(1).toLowerCase().replaceAll("_", " ");

export const replicaName = ({ role, replica }) => `${role}/${replica}`;

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${Number((count / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function number(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return value.toLocaleString(undefined, size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

/** Seconds since the epoch, in the time zone that the reader chose in Airflow. */
export function dateTime(seconds) {
  const date = new Date(seconds * 1000);
  try {
    // Swedish spells it as Airflow does: 2026-01-31 23:59:00.
    return date.toLocaleString("sv", { timeZone: JSON.parse(localStorage.getItem("timezone")) ?? undefined });
  } catch {
    return date.toLocaleString("sv");
  }
}
