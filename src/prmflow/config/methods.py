"""The built-in methods, each by the name that params.yaml gives it and by its import path.

A new one takes a module and a line here. It is loaded as a user's plugin is, so it gets the same checks, and only the
methods that a run uses are imported.
"""

ANNOTATORS = {
    "omegaprm": "prmflow.annotators.omegaprm:OMEGAPRM",
    "adaptive": "prmflow.annotators.adaptive:ADAPTIVE_SEARCH",
    "every_step": "prmflow.annotators.monte_carlo:EVERY_STEP",
    "mcts": "prmflow.annotators.mcts:MCTS",
    "outcome": "prmflow.annotators.monte_carlo:OUTCOME",
    "teacher": "prmflow.annotators.labellers:TEACHER",
    "judge": "prmflow.annotators.labellers:JUDGE",
    "consensus": "prmflow.annotators.labellers:CONSENSUS",
    "mutation": "prmflow.annotators.mutation:MUTATION",
}

OBJECTIVES = {
    "chain": "prmflow.training.chain:CHAIN",
    "soft": "prmflow.training.objectives:SOFT",
    "hard": "prmflow.training.objectives:HARD",
    "visit_weighted": "prmflow.training.objectives:VISIT_WEIGHTED",
    "pairwise": "prmflow.training.objectives:PAIRWISE",
    "three_class": "prmflow.training.objectives:THREE_CLASS",
    "outcome": "prmflow.training.objectives:OUTCOME",
}

DOMAINS = {
    "math": "prmflow.domains.math.domain:MathDomain",
    "code": "prmflow.domains.code.domain:CodeDomain",
}

SEARCHES = {
    "beam": "prmflow.search.beam:beam",
    "dvts": "prmflow.search.beam:dvts",
    "mcts": "prmflow.search.mcts:mcts",
    "hgs": "prmflow.search.hgs:hgs",
    "best_of_n": "prmflow.search.beam:best_of_n",
}
