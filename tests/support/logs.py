"""Made-up chat logs. An agent looks up a price and adds to it, and says `Oops` in the step where it goes wrong."""

import json

from prmflow.data.builtin import builtin_problems

TOOLS = [{"type": "function", "function": {"name": "price", "parameters": {"type": "object"}}}]


def call(name, arguments, id="c1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat(question="What do two pens cost?", price="3", reply="2 * 3 = 6.\n\nThey cost 6.", system="Be brief."):
    return [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call("price", '{"item": "pen"}')]},
        {"role": "tool", "tool_call_id": "c1", "content": price},
        {"role": "assistant", "content": reply},
    ]


def agent_logs(count):
    """One log for each question. Every other one fails."""
    for number, problem in enumerate(builtin_problems(count)):
        passed = number % 2 == 0
        reply = f"{'Well' if passed else 'Oops'}, that gives {number}.\n\nThe answer is {number}."
        topic = "shop" if number % 4 < 2 else "farm"
        yield {"id": f"log-{number}", "messages": chat(problem.question, reply=reply), "passed": passed, "topic": topic}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
