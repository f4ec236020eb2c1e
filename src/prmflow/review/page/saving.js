// Requests to the server, and the ratings on their way to it. They go one at a time, in order, until each is saved.

const RETRY_MILLISECONDS = 1000;
const HOPELESS = [404, 409, 422];
export const DATA_IN_USE = 423;

export async function request(path, body) {
  const headers = { "X-Review-Token": location.hash.slice(1), "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(`api/${path}`, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  } catch {
    throw new Error("`prmflow review` does not answer. Start it again, and open its new address in this tab.");
  }
  const reply = await response.json().catch(() => ({}));
  if (response.ok) return reply;
  const message = reply.error ?? `The server answered with status ${response.status}. Its terminal says more.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export class Outbox {
  pending = [];
  // Why the first pending rating is not saved yet.
  failure = null;

  constructor({ onSaved, onRefused, onChange }) {
    Object.assign(this, { onSaved, onRefused, onChange });
    addEventListener("beforeunload", (event) => this.pending.length && event.preventDefault());
  }

  add(change) {
    this.pending.push(change);
    if (this.pending.length === 1) this.#send();
  }

  latestFor(stepId) {
    return this.pending.findLast((change) => change.stepId === stepId);
  }

  async #send() {
    while (this.pending.length) {
      const { solution, step, rating, replaces } = this.pending[0];
      try {
        this.onSaved(await request("rate", { solution, step, rating, replaces }));
      } catch (error) {
        if (!HOPELESS.includes(error.status)) {
          this.failure = error;
          this.onChange();
          await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
          continue;
        }
        this.onRefused(error);
      }
      this.pending.shift();
      this.failure = null;
      this.onChange();
    }
  }
}
