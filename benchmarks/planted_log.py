"""Prints the built-in problems with logged solutions: the worked one, and one for each kind of planted wrong step.

An outcome-only model that is trained on these sees the very kinds of error that `first_errors.py` measures, and is told
only how each solution ends.
"""

import json

from mistakes import KINDS, is_plantable, plant

from prmflow.config.preparation import Prepare
from prmflow.data.builtin import builtin_problems

if __name__ == "__main__":
    for problem in builtin_problems(Prepare().builtin):
        planted = ["".join(plant(problem, kind)[0]) for kind in KINDS if is_plantable(problem)]
        responses = [problem.worked_solution + "\n", *planted]
        print(json.dumps({"question": problem.question, "answer": problem.answer, "responses": responses}))
