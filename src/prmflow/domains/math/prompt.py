"""The worked examples of a few-shot prompt."""

# One example for each way of combining two numbers, so that a small policy copies the layout and not an operation.
EXAMPLES = [
    (
        "A choir has 13 women and 15 men. They stand in rows of 7. How many rows do they make?",
        ["The choir has 13 + 15 = 28 singers.", "They make 28 / 7 = 4 rows.", "The answer is 4."],
    ),
    (
        "Ines has 4 trays with 6 seedlings in each. She plants 5 of them. How many seedlings does she have left?",
        ["Ines had 4 * 6 = 24 seedlings.", "Now she has 24 - 5 = 19 seedlings.", "The answer is 19."],
    ),
    (
        "Ravi had 46 tickets. He used 19 of them. Then he got 8 more. How many tickets does he have now?",
        ["After using 19, he had 46 - 19 = 27 tickets.", "Then he had 27 + 8 = 35 tickets.", "The answer is 35."],
    ),
]
THOUGHTS = [
    [("Find the number of singers.", "13 + 15 = 28"), ("Divide them into rows.", "28 / 7 = 4")],
    [("Find the number of seedlings she had.", "4 * 6 = 24"), ("Take away the planted ones.", "24 - 5 = 19")],
    [("Take away the used tickets.", "46 - 19 = 27"), ("Add the new tickets.", "27 + 8 = 35")],
]
THOUGHT_EXAMPLES = [
    (question, [*thoughts, ("State the answer.", steps[-1])])
    for (question, steps), thoughts in zip(EXAMPLES, THOUGHTS, strict=True)
]
