// Formats numbers, times and states for people.

export const plural = (count, one, many = `${one}s`) => `${count.toLocaleString()} ${count === 1 ? one : many}`;

/** "OUT_OF_MEMORY" as "Out of memory". */
export const sentenceCase = (name) => name[0].toUpperCase() + name.slice(1).toLowerCase().replaceAll("_", " ");

export const replicaName = ({ role, replica }) => `${role}/${replica}`;

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log10(count || 1) / 3), 4);
  return `${Number((count / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** NaN and the infinities come from the server by name, as JSON lacks them. */
export const isNotFinite = (value) => ["NaN", "Infinity", "-Infinity"].includes(value);

export function number(value) {
  if (typeof value !== "number") return value;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return value.toLocaleString(undefined, size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

export const percent = (share) => `${share && share < 0.01 ? "<1" : Math.round(100 * share)}%`;

export function amount(value) {
  if (value && value < 0.01) return "<0.01";
  return value.toLocaleString(undefined, { maximumFractionDigits: value < 10 ? 2 : value < 100 ? 1 : 0 });
}

export function money(value) {
  if (value && value < 0.01) return "<0.01";
  const digits = value < 10_000 ? 2 : 0;
  return value.toLocaleString(undefined, { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

export const memory = (mb) => (mb < 1024 ? `${Math.round(mb)} MB` : `${amount(mb / 1024)} GB`);

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60).toLocaleString()} h ${minutes % 60} min`;
}

/** What was not measured stays blank. It is not zero. */
export const orBlank = (format, value) => (value === null || value === undefined ? "" : format(value));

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
