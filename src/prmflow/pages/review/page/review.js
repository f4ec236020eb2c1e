import { drawRefused, RatedList } from "./panels.js";
import { about, DATA_IN_USE, Outbox, request } from "./saving.js";

const POLL_MILLISECONDS = 500;
const KEYS = {
  r: "right", 1: "right", n: "neutral", 2: "neutral", w: "wrong", 3: "wrong",
  enter: "next", arrowright: "next", arrowleft: "back", s: "skip", u: "undo", backspace: "undo",
  arrowup: "up", k: "up", arrowdown: "down", j: "down", m: "hints", e: "unfold", l: "list",
};

const element = (id) => document.getElementById(id);
const button = (action) => document.querySelector(`[data-action=${action}]`);
const rows = () => [...document.querySelectorAll(".step")];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The solutions that this tab has shown. `place` is past their end while a message is shown.
const shown = [];
let place = 0;
// The step that the next key rates. It is past the last step once that is rated.
let cursor = 0;
const undoable = [];
let isLoading = false, startsAtOnce = false, hintsAsked = null, error = null;

const outbox = new Outbox({ onReply: absorb, onChange: draw, onRefused: refresh });
const list = new RatedList(open);
const current = () => shown[place];
const ratingOf = (stepId) => outbox.ratingOf(stepId);

function isFinished({ steps }) {
  return Boolean(ratingOf(steps.at(-1))) || steps.some((step) => ratingOf(step) === "wrong");
}

function absorb({ totals, file, notice }) {
  const summary = `${counted(totals.steps, "step")} of ${counted(totals.solutions, "solution")} in ${file}`;
  element("totals").textContent = totals.steps ? summary : `Ratings go to ${file}`;
  say("notice", notice);
}

// Shows the text, with what is between backticks as code, or hides the element.
function say(id, text) {
  const target = element(id);
  if (target.dataset.text === (text ?? "")) return;
  target.dataset.text = text ?? "";
  target.hidden = !text;
  const code = (textContent) => Object.assign(document.createElement("code"), { textContent });
  target.replaceChildren(...(text ?? "").split("`").map((part, index) => (index % 2 ? code(part) : part)));
}

function draw() {
  const solution = current(), { changes, failure, refused } = outbox;
  const isWaiting = failure?.status === DATA_IN_USE;
  rows().forEach((row, index) => {
    const step = solution.steps[index], rating = ratingOf(step);
    row.dataset.rating = row.querySelector(".rating").textContent = rating ?? "";
    row.dataset.state = outbox.latestFor(step) ? (failure ? "unsaved" : "saving") : "saved";
    row.ariaCurrent = index === cursor ? "step" : null;
  });
  const unsaved = failure || refused.length ? `${counted(changes.length, "rating")} not saved` : "";
  element("saved").textContent = changes.length ? unsaved || "Saving" : outbox.hasSaved ? "Saved" : "";
  element("saved").className = unsaved && "unsaved";
  drawRefused(outbox, open);
  const trouble = [
    failure ? `${isWaiting ? "" : "Not saved, and trying again. "}${failure.message}` : error,
    unsaved && outbox.isAtRisk && "Keep this tab open: the browser does not hold all of these ratings.",
  ];
  say("error", trouble.filter(Boolean).join(" "));
  element("error").className = isWaiting ? "waiting" : "";
  element("prompt").textContent = solution ? promptFor(solution) : "";
  button("next").classList.toggle("ready", solution ? isFinished(solution) : isLoading);
  for (const action of ["right", "neutral", "wrong"]) button(action).disabled = !solution?.steps[cursor];
  for (const action of ["skip", "hints"]) button(action).disabled = !solution;
  button("unfold").disabled = !document.querySelector("details");
  button("undo").disabled = !undoable.length;
}

function promptFor(solution) {
  const count = solution.steps.length;
  if (cursor >= count) return "Done. Enter brings the next solution.";
  if (isFinished(solution) && !ratingOf(solution.steps[cursor])) return "The remaining steps are optional.";
  return `Step ${cursor + 1} of ${count}`;
}

function moveTo(index) {
  cursor = index;
  draw();
  const row = rows()[Math.min(cursor, current().steps.length - 1)];
  // The step matters most, and then as much as fits of the context before it.
  row.parentElement.scrollIntoView({ block: "nearest" });
  row.scrollIntoView({ block: "nearest" });
}

function show(index, step) {
  place = index;
  hideHints();
  say("message", null);
  // The server has escaped all text in it, and the content security policy would run no script from it.
  element("solution").innerHTML = current().html;
  scrollTo(0, 0);
  cursor = step ?? current().steps.findLastIndex(ratingOf) + 1;
  // A new solution is read from its question on, however far down its first step is.
  if (cursor) moveTo(cursor);
  else draw();
}

function showMessage(text) {
  place = shown.length;
  hideHints();
  element("solution").replaceChildren();
  say("message", text);
}

// Another tab, or an editor, may have changed the file.
async function refresh() {
  if (current()) await outbox.ask(about("ratings", current())).catch(() => null);
  draw();
}

function revisit(index, step) {
  show(index, step);
  refresh();
}

// It goes before the solution on the page, so that Enter leads back there.
async function open({ id, problem }, step) {
  if (isLoading) return;
  isLoading = true;
  try {
    const { solution } = await outbox.ask(about("solution", { id, problem }));
    if (!shown.some((each) => each.id === id)) shown.splice(place, 0, solution);
    const wrong = solution.steps.findIndex((each) => ratingOf(each) === "wrong");
    show(shown.findIndex((each) => each.id === id), step ?? Math.max(wrong, 0));
  } catch (failure) {
    error = failure.message;
  }
  isLoading = false;
  draw();
}

async function advance() {
  if (place + 1 < shown.length) return revisit(place + 1);
  isLoading = true;
  try {
    let reply;
    while ((reply = await outbox.ask("next", { after: shown.at(-1)?.id, at_once: startsAtOnce })).ranking) {
      showMessage(`The model has scored ${reply.ranking.scored} of ${reply.ranking.of} solutions, to find those that `
        + "teach it most. Press `Enter` to start without waiting.");
      draw();
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
    if (reply.solution) {
      show(shown.push(reply.solution) - 1);
    } else {
      const skipped = reply.skipped ? ` The next start offers the ${counted(reply.skipped, "solution")} you skipped.` : "";
      showMessage(`Nothing is left to review. \`prmflow run\` trains on your ratings.${skipped}`);
    }
  } catch (failure) {
    error = failure.message;
  }
  isLoading = false;
  draw();
}

function change(step, rating, replaces) {
  const { id, problem, steps } = current();
  outbox.add({ solution: id, problem, stepId: steps[step], step, rating, replaces });
}

function rate(rating) {
  const stepId = current()?.steps[cursor];
  if (!stepId) return;
  const before = ratingOf(stepId);
  undoable.push({ solution: current(), step: cursor, before, rating });
  change(cursor, rating, before);
  moveTo(cursor + 1);
}

function undo() {
  const last = undoable.pop();
  if (!last) return;
  if (last.solution !== current()) revisit(shown.indexOf(last.solution), last.step);
  if (last.rating) change(last.step, last.before, last.rating);
  moveTo(last.step);
}

function leave() {
  if (current() && !isFinished(current())) undoable.push({ solution: current(), step: cursor });
  advance();
}

function hideHints() {
  hintsAsked = null;
  element("hints").hidden = true;
  element("hints").replaceChildren();
  button("hints").ariaPressed = "false";
  for (const hint of document.querySelectorAll(".hint")) {
    hint.hidden = true;
    hint.replaceChildren();
  }
}

async function showHints() {
  const asked = (hintsAsked = {}), path = about("hints", current());
  button("hints").ariaPressed = "true";
  const tag = (textContent, isBad) =>
    Object.assign(document.createElement("span"), { textContent, className: isBad ? "bad" : "" });
  while (hintsAsked === asked) {
    const reply = await request(path).catch((failure) => ({ steps: [], summary: tag(failure.message).innerHTML }));
    if (hintsAsked !== asked) return;
    element("hints").innerHTML = reply.summary + (reply.pending ? " The model's scores are on their way." : "");
    element("hints").hidden = false;
    const hints = document.querySelectorAll(".hint");
    reply.steps.forEach(({ score, flagged, label, verdict }, index) => {
      hints[index].replaceChildren();
      if (score !== null) hints[index].append(tag(`model: ${score.toFixed(2)}${flagged ? ", flagged" : ""}`, flagged));
      if (label) hints[index].append(tag(label, verdict === false));
      hints[index].hidden = !hints[index].children.length;
    });
    if (!reply.pending) return;
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

// The context just before the current step, or all of it where that step has none.
function unfold() {
  const own = rows()[cursor]?.parentElement.querySelectorAll("details") ?? [];
  const folds = [...(own.length ? own : document.querySelectorAll("details"))];
  const opens = folds.some((fold) => !fold.open);
  for (const fold of folds) fold.open = opens;
  if (opens) folds[0]?.scrollIntoView({ block: "nearest" });
  else if (current()) moveTo(cursor);
}

const ACTIONS = {
  right: () => rate("right"),
  neutral: () => rate("neutral"),
  wrong: () => rate("wrong"),
  next: leave,
  skip: leave,
  back: () => (place ? revisit(place - 1) : list.show()),
  list: () => list.show(),
  undo,
  up: () => current() && moveTo(Math.max(cursor - 1, 0)),
  down: () => current() && moveTo(Math.max(cursor, Math.min(cursor + 1, current().steps.length - 1))),
  hints: () => current() && (hintsAsked ? hideHints() : showHints()),
  unfold,
};

function act(action) {
  // A key that is pressed before the next solution is there must not rate a step that nobody has seen.
  if (isLoading) {
    startsAtOnce ||= action === "next";
    return;
  }
  error = null;
  ACTIONS[action]();
}

addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  const activatesFocus = event.key === "Enter" && event.target.matches("button, summary");
  if (!action || list.isOpen || activatesFocus || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat || action === "up" || action === "down") act(action);
});

addEventListener("click", (event) => {
  const control = event.target.closest("button, summary"), row = event.target.closest(".step");
  // After a click, Enter still means the next solution.
  if (event.detail) control?.blur();
  if (control?.dataset.action) act(control.dataset.action);
  else if (row) {
    cursor = rows().indexOf(row);
    draw();
  }
});

addEventListener("focus", () => {
  outbox.send();
  refresh();
});
addEventListener("hashchange", () => (current() ? refresh() : act("next")));
new ResizeObserver(([{ target }]) => {
  document.documentElement.style.scrollPaddingBottom = `${target.offsetHeight + 48}px`;
}).observe(document.querySelector("footer"));
outbox.send();
advance();
