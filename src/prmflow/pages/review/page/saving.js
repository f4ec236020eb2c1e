// Requests to the server, and the ratings on their way to it. They go one at a time, in order. A change leaves the
// outbox only once it is saved, or its rater has replaced or discarded it.

import { keep, keptChanges, outcomes, settle } from "./keeping.js";

const RETRY_MILLISECONDS = 1000;
const REFUSALS = [404, 409, 422];
export const DATA_IN_USE = 423;

export const about = (route, { id, problem }) => `${route}/${id}?problem=${problem}`;

export async function request(path, body) {
  const headers = {
    "X-Review-Token": location.hash.slice(1), "X-Review-Page": location.pathname, "Content-Type": "application/json",
  };
  let response;
  try {
    response = await fetch(`api/${path}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  } catch {
    throw new Error("`prmflow review` does not answer. Start it again, and open its new address.");
  }
  const reply = await response.json().catch(() => ({}));
  if (response.ok) return reply;
  const message = reply.error ?? `The server answered with status ${response.status}. Its terminal says more.`;
  throw Object.assign(new Error(message), { status: response.status, current: reply.current });
}

export class Outbox {
  // All that is not saved, oldest first. One with a `refusal` waits for its rater to decide.
  changes = [];
  // Why the first of the others is not saved yet.
  failure = null;
  // Whether some would not outlive this tab.
  isAtRisk = false;
  // By step id: the rating in the file, and how many saves this tab had seen when it asked.
  #file = new Map();
  #saves = 0;
  #isSending = false;

  constructor({ onReply, onRefused, onChange }) {
    Object.assign(this, { onReply, onRefused, onChange });
    addEventListener("beforeunload", (event) => this.changes.length && event.preventDefault());
  }

  get refused() {
    return this.changes.filter((change) => change.refusal);
  }

  get hasSaved() {
    return this.#saves > 0;
  }

  latestFor(stepId) {
    return this.changes.findLast((change) => change.stepId === stepId && !change.refusal);
  }

  ratingOf(stepId) {
    return (this.latestFor(stepId) ?? this.#file.get(stepId))?.rating ?? null;
  }

  // A request whose reply has ratings. One that a save has overtaken does not take that save back.
  async ask(path, body) {
    const saves = this.#saves, reply = await request(path, body);
    for (const [stepId, rating] of Object.entries(reply.ratings)) {
      if (saves >= (this.#file.get(stepId)?.saves ?? 0)) this.#file.set(stepId, { rating, saves });
    }
    this.onReply(reply);
    return reply;
  }

  add(change) {
    for (const each of this.refused) if (each.stepId === change.stepId) this.#settle(each, false);
    const time = Math.max(Date.now(), (this.changes.at(-1)?.time ?? 0) + 1);
    this.changes.push({ ...change, id: crypto.randomUUID().slice(0, 8), time });
    this.send();
  }

  // Its rater has now seen what it replaces.
  insist({ refusal, ...change }) {
    this.add({ ...change, replaces: refusal.current === undefined ? change.replaces : refusal.current });
  }

  discard(change) {
    this.#settle(change, false);
    this.send();
  }

  async send() {
    this.#share();
    if (this.#isSending) return;
    this.#isSending = true;
    // Tabs share their changes, so they take turns, or one could repeat a change that the other has since undone.
    while (await navigator.locks.request("saving", () => this.#sendOne())) {
      this.#share();
      if (this.failure) await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
    this.#isSending = false;
    // The lock is released a moment after the last look.
    if (this.changes.some((change) => !change.refusal)) this.send();
  }

  // Whether there was one to send.
  async #sendOne() {
    this.#share();
    const change = this.changes.find((each) => !each.refusal);
    if (!change) return false;
    const { solution, problem, step, rating, replaces } = change;
    try {
      await this.ask("rate", { solution, problem, step, rating, replaces });
      this.#settle(change, true);
      this.failure = null;
    } catch (error) {
      this.failure = REFUSALS.includes(error.status) ? null : error;
      if (!this.failure) this.#refuse(change, error);
    }
    return true;
  }

  // Only the last word on a step matters, and later changes of it were made in the same ignorance.
  #refuse(change, refusal) {
    const own = this.changes.filter((each) => each.stepId === change.stepId && !each.refusal), last = own.pop();
    for (const each of own) this.#settle(each, false);
    if (last) Object.assign(last, last === change ? { refusal } : { replaces: change.replaces });
    this.onRefused();
  }

  #settle(change, isSaved) {
    settle(change, isSaved);
    this.#remove(change, isSaved);
  }

  #remove(change, isSaved) {
    this.changes = this.changes.filter((each) => each !== change);
    if (isSaved) this.#file.set(change.stepId, { rating: change.rating, saves: ++this.#saves });
  }

  // Drops what other tabs have settled, takes up what they hold or left behind, and has the browser keep the rest.
  #share() {
    const settled = outcomes();
    for (const change of this.changes) if (settled.has(change.id)) this.#remove(change, settled.get(change.id));
    const others = keptChanges().filter(({ id }) => !this.changes.some((change) => change.id === id));
    this.changes = [...this.changes, ...others].sort((a, b) => a.time - b.time);
    this.isAtRisk = !keep(this.changes);
    if (this.changes.length === this.refused.length) this.failure = null;
    this.onChange();
  }
}
