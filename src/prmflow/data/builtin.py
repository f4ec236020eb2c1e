"""Word problems with known worked steps, for a run that has no data.

A generated problem is a story about one quantity: an opening, one to three events that change it, and a question.
Those share a few wordings, so a model also gets some that a language model wrote out one by one.
"""

import random
import re
from dataclasses import dataclass
from importlib.resources import files

from prmflow.core.problem import Problem

PEOPLE = [
    *((name, "she") for name in ("Amara", "Bea", "Chloe", "Dina", "Elsa", "Farah", "Greta", "Hana", "Lucia", "Mei")),
    *((name, "she") for name in ("Nadia", "Olga", "Priya", "Rosa", "Tess", "Yara")),
    *((name, "he") for name in ("Arjun", "Ben", "Carlos", "Dev", "Emil", "Felix", "Hugo", "Ivan", "Jonas", "Kofi")),
    *((name, "he") for name in ("Leo", "Mateo", "Noah", "Omar", "Sam", "Theo")),
]

# The thing counted, its container, the containers, and where one gets it.
THINGS = [
    ("marbles", "bag", "bags", "toy shop"),
    ("stamps", "album", "albums", "post office"),
    ("pencils", "case", "cases", "school store"),
    ("plums", "basket", "baskets", "orchard"),
    ("muffins", "tin", "tins", "bakery"),
    ("shells", "bucket", "buckets", "beach"),
    ("stickers", "folder", "folders", "craft fair"),
    ("eggs", "carton", "cartons", "farm"),
    ("buttons", "jar", "jars", "flea market"),
    ("postcards", "envelope", "envelopes", "museum"),
    ("candles", "box", "boxes", "gift shop"),
    ("tulips", "vase", "vases", "garden center"),
    ("comics", "crate", "crates", "book sale"),
    ("beads", "pouch", "pouches", "hobby club"),
    ("lemons", "sack", "sacks", "market"),
    ("balloons", "pack", "packs", "carnival"),
]

PLAIN_OPENINGS = [
    "{name} has {a} {item}.",
    "{name} came home from the {place} with {a} {item}.",
    "At the start of the week, {name} owned {a} {item}.",
    "{name} counted all the {item} {he} had and got {a}.",
    "{name} keeps {a} {item} in the cupboard.",
]
PRODUCT_OPENINGS = [
    "{name} has {a} {boxes} with {b} {item} in each.",
    "{name} bought {a} {boxes} of {item} at the {place}. Each {box} held {b} {item}.",
    "Every day for {a} days, {name} collected {b} {item}.",
    "{name} laid out {a} rows of {b} {item}.",
]
SUM_OPENINGS = [
    "{name} got {a} {item} on Monday and {b} {item} on Tuesday.",
    "{name} has {a} large {item} and {b} small {item}.",
    "{name} had {a} {item} at home and brought back {b} more from the {place}.",
    "{name} put {a} {item} in one {box} and {b} in another.",
]
GAINS = [
    "{friend} gave {name} {b} more.",
    "Later {he} found another {b} {item}.",
    "{He} bought {b} more at the {place}.",
    "Then {he} won {b} {item} in a raffle.",
    "A parcel arrived with {b} extra {item} for {name}.",
]
LOSSES = [
    "{He} gave {b} of them to {friend}.",
    "On the bus {he} lost {b} {item}.",
    "{He} sold {b} to a neighbor.",
    "After that, {he} threw away {b} damaged ones.",
    "{friend} took {b} of the {item}.",
    "{He} donated {b} {item} to a charity.",
]
DOUBLINGS = [
    "By trading, {he} doubled the number of {item} {he} had.",
    "A month later {he} had twice as many.",
]
QUESTIONS = [
    "How many {item} does {name} have now?",
    "How many {item} does {he} end up with?",
    "What is the number of {item} that {name} has at the end?",
    "Find how many {item} {name} has after this.",
]
# The last sentence, its question and its step.
DIVISIONS = [
    (
        "Finally {he} packed all the {item} into gift bags, {b} to a bag.",
        "How many gift bags did {he} fill?",
        "{He} filled {a} / {b} = {total} gift bags.",
    ),
    (
        "Finally {he} shared all the {item} equally among {b} cousins.",
        "How many {item} did each cousin get?",
        "Each cousin got {a} / {b} = {total} {item}.",
    ),
]

PRODUCT_STEP = "{name} starts with {a} * {b} = {total} {item}."
SUM_STEP = "{name} starts with {a} + {b} = {total} {item}."
GAIN_STEP = "With {b} more, {he} has {a} + {b} = {total} {item}."
LOSS_STEP = "With {b} fewer, {he} has {a} - {b} = {total} {item}."
DOUBLING_STEP = "Twice as many is {a} * {b} = {total} {item}."

EVENT_COUNTS = (1, 1, 1, 1, 2, 2, 2, 3)


@dataclass(frozen=True)
class Event:
    """One sentence of the story, the step that works it out, and the quantity after it."""

    sentence: str
    step: str | None
    total: int


def written_problems() -> list[Problem]:
    """Each line of the file has a question and its steps, of which the last holds the answer."""
    rows = (line.split(" | ") for line in (files("prmflow.data") / "word_problems.txt").read_text("utf-8").splitlines())
    return [Problem(question, re.findall(r"\d+", steps[-1])[-1], {"steps": steps}) for question, *steps in rows]


def builtin_problems(count: int) -> list[Problem]:
    """Each problem has a seed of its own, so a larger count keeps the problems of a smaller one."""
    problems: dict[str, Problem] = {}
    seed = 0
    while len(problems) < count:
        problem = _problem(random.Random(seed))
        problems.setdefault(problem.question, problem)
        seed += 1
    return list(problems.values())


def _problem(rng: random.Random) -> Problem:
    (name, pronoun), (friend, _) = rng.sample(PEOPLE, 2)
    item, box, boxes, place = rng.choice(THINGS)
    words = {"name": name, "friend": friend, "he": pronoun, "He": pronoun.title()}
    words |= {"item": item, "box": box, "boxes": boxes, "place": place}

    events = rng.choice(EVENT_COUNTS)
    # A single event needs an opening with arithmetic in it, or the problem would have one step.
    story = [_opening(rng, with_arithmetic=events == 1)]
    for _ in range(events):
        story.append(_next_event(rng, story[-1].total, used=[event.sentence for event in story]))
    question, total = rng.choice(QUESTIONS), story[-1].total
    groups = [size for size in range(2, 10) if total % size == 0 and size < total]
    if groups and events < max(EVENT_COUNTS) and rng.random() < 0.15:
        size = rng.choice(groups)
        sentence, question, step = rng.choice(DIVISIONS)
        story.append(_filled(sentence, step, total, size, total // size))

    steps = [event.step.format(**words) for event in story if event.step]
    text = " ".join([*(event.sentence for event in story), question]).format(**words)
    return Problem(text, str(story[-1].total), {"steps": [*steps, f"The answer is {story[-1].total}."]})


def _opening(rng: random.Random, with_arithmetic: bool) -> Event:
    if not with_arithmetic:
        total = rng.randint(10, 40)
        return _filled(rng.choice(PLAIN_OPENINGS), None, total, 0, total)
    if rng.random() < 0.5:
        a, b = rng.randint(2, 9), rng.randint(3, 9)
        return _filled(rng.choice(PRODUCT_OPENINGS), PRODUCT_STEP, a, b, a * b)
    a, b = rng.randint(3, 20), rng.randint(2, 12)
    return _filled(rng.choice(SUM_OPENINGS), SUM_STEP, a, b, a + b)


def _next_event(rng: random.Random, total: int, used: list[str]) -> Event:
    while True:
        kind = rng.random()
        if kind < 0.5 and total > 4:
            b = rng.randint(2, min(total - 2, 12))
            event = _filled(rng.choice(LOSSES), LOSS_STEP, total, b, total - b)
        elif kind < 0.9 or total > 30:
            b = rng.randint(2, 12)
            event = _filled(rng.choice(GAINS), GAIN_STEP, total, b, total + b)
        else:
            event = _filled(rng.choice(DOUBLINGS), DOUBLING_STEP, total, 2, total * 2)
        if event.sentence not in used:
            return event


def _filled(sentence: str, step: str | None, a: int, b: int, total: int) -> Event:
    def fill(template: str) -> str:
        return template.replace("{a}", str(a)).replace("{b}", str(b)).replace("{total}", str(total))

    return Event(fill(sentence), step and fill(step), total)
