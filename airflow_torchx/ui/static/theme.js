// Copies Airflow's colours and fonts, including a site's own theme, from the page that frames this one.

// Each is `--chakra-NAME` there and `--NAME` here. page.css has values for when the page stands alone.
const TOKENS = [
  ...["bg", "bg-panel", "bg-muted", "fg", "fg-muted", "fg-error", "fg-warning"],
  ...["border", "border-emphasized", "brand-solid", "brand-contrast", "brand-fg"],
  ...["success", "failed", "running", "queued"].flatMap((state) => [`${state}-solid`, `${state}-contrast`]),
]
  .map((name) => `colors-${name}`)
  .concat("fonts-body", "fonts-mono");

const root = document.documentElement;

export const token = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();

/** Take on Airflow's theme, and call `onChange` whenever the reader switches it. */
export function followTheme(onChange) {
  const airflow = window.frameElement?.ownerDocument.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    root.classList.toggle("dark", airflow ? airflow.classList.contains("dark") : system.matches);
    const theirs = getComputedStyle(airflow ?? root);
    for (const name of TOKENS) root.style.setProperty(`--${name}`, theirs.getPropertyValue(`--chakra-${name}`));
    onChange();
  };
  const observer = new MutationObserver(apply);
  if (airflow) observer.observe(airflow, { attributeFilter: ["class"] });
  addEventListener("pagehide", () => observer.disconnect());
  system.addEventListener("change", apply);
  apply();
}
