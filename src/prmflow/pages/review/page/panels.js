// What the page shows beside its solution: the ratings that the server refused, and the list of rated solutions.

import { request } from "./saving.js";

const element = (id) => document.getElementById(id);
const made = (tag, textContent, onclick) => Object.assign(document.createElement(tag), { textContent, onclick });

let drawn = "";

// Each stays until its rater has decided on it.
export function drawRefused(outbox, open) {
  const { refused } = outbox, ids = refused.map(({ id }) => id).join();
  // Buttons that are made anew would lose the focus, and a click that has begun.
  if (ids === drawn) return;
  drawn = ids;
  element("refused").hidden = !ids;
  element("refused").replaceChildren(...refused.map((change) => {
    const { solution, problem, step, rating, refusal } = change, isConflict = refusal.current !== undefined;
    const row = made("li");
    row.append(made("span", `Not saved: ${rating ?? "no rating"} for step ${step + 1}. ${refusal.message}`));
    if (isConflict) row.append(made("button", "Show", () => open({ id: solution, problem }, step)));
    row.append(made("button", isConflict ? "Save mine" : "Try again", () => outbox.insist(change)));
    row.append(made("button", "Discard mine", () => outbox.discard(change)));
    return row;
  }));
}

export class RatedList {
  #dialog = document.querySelector("dialog");
  #filled = null;

  constructor(open) {
    element("search").addEventListener("input", () => this.#fill());
    element("close").addEventListener("click", () => this.#dialog.close());
    this.#dialog.addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#filled;
      element("rated").querySelector("button")?.click();
    });
    this.#dialog.addEventListener("keydown", (event) => {
      const stops = [element("search"), ...element("rated").querySelectorAll("button")];
      const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!move) return;
      event.preventDefault();
      stops[stops.indexOf(event.target) + move]?.focus();
    });
    element("rated").addEventListener("click", (event) => {
      const chosen = event.target.closest("button");
      if (!chosen) return;
      this.#dialog.close();
      open(chosen.dataset);
    });
  }

  get isOpen() {
    return this.#dialog.open;
  }

  show() {
    element("rated").replaceChildren();
    element("search").value = "";
    this.#dialog.showModal();
    this.#fill();
  }

  #fill() {
    const filled = (this.#filled = request("rated", { words: element("search").value })
      .catch((failure) => ({ html: made("p", failure.message).outerHTML }))
      .then(({ html }) => {
        if (filled === this.#filled) element("rated").innerHTML = html;
      }));
  }
}
