// Unsaved changes, kept in the browser. Cookies are the only storage that all ports of a host share, so a change
// outlives a reload, its tab and a new port. Their path is that of the workspace's page, and they hold no text of it.

// A browser evicts cookies past 180 for a host, also those of other workspaces and programs.
const MAX_KEPT = 80, MAX_OUTCOMES = 300;
const YEAR_SECONDS = 365 * 24 * 3600;
const CHANGE = "prmflow-change-", OUTCOMES = "prmflow-outcomes";

const cookies = () => new Map(document.cookie.split("; ").map((cookie) => cookie.split("=")));

function write(name, value) {
  document.cookie = `${name}=${value}; path=${location.pathname}; max-age=${value ? YEAR_SECONDS : 0}; samesite=strict`;
}

export function keptChanges() {
  const own = [...cookies()].filter(([name]) => name.startsWith(CHANGE));
  return own.map(([, value]) => JSON.parse(atob(value)));
}

// Whether the browser now holds them all. It may be set to refuse cookies.
export function keep(changes) {
  const before = cookies();
  for (const { refusal, ...change } of changes.slice(0, MAX_KEPT)) {
    const value = btoa(JSON.stringify(change)).replaceAll("=", "");
    if (before.get(CHANGE + change.id) !== value) write(CHANGE + change.id, value);
  }
  const after = cookies();
  return changes.every(({ id }) => after.has(CHANGE + id));
}

const latestOutcomes = () => cookies().get(OUTCOMES)?.split(".") ?? [];

// Whether each of the latest changes was saved, by id. A missing cookie would not tell: it may have been cleared.
export function outcomes() {
  return new Map(latestOutcomes().map((each) => [each.slice(1), each.startsWith("+")]));
}

export function settle({ id }, isSaved) {
  write(OUTCOMES, [...latestOutcomes(), `${isSaved ? "+" : "-"}${id}`].slice(-MAX_OUTCOMES).join("."));
  write(CHANGE + id, "");
}
