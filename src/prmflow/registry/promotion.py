"""Putting a version through the gate, and moving the aliases."""

import json
from dataclasses import asdict

from prmflow.config.params import Params
from prmflow.domains import get_domain
from prmflow.errors import RunError
from prmflow.evaluation.gate import Contender, Decision, decide
from prmflow.evaluation.samples import read_samples, score_trees
from prmflow.evaluation.tuning import Tuning
from prmflow.files import check_format, digest, file_digest
from prmflow.registry.connection import CHALLENGER, CHAMPION, Registry
from prmflow.registry.lineage import FORMAT, FORMAT_TAG
from prmflow.registry.registration import CARD_TAG, PICKER_TAG
from prmflow.reward.card import Card
from prmflow.tree import read_trees
from prmflow.workspace.layout import Workspace

DECISION_TAG = "prmflow.decision"


def promote(registry: Registry, workspace: Workspace, params: Params, version: str) -> Decision:
    """Makes `version` the challenger, and the champion if it passes. The same question is never decided twice."""
    client, champion = registry.client, registry.aliases().get(CHAMPION)
    tags = client.get_model_version(registry.name, version).tags
    check_format(f"Version {version} of {registry.name}", tags.get(FORMAT_TAG), FORMAT)
    client.set_registered_model_alias(registry.name, CHALLENGER, version)
    if version == champion:
        return Decision(True, "this version was promoted earlier.")

    case = digest(champion, file_digest(workspace.scores("validation"), workspace.tuning), params.registry.model_dump())
    earlier = json.loads(tags.get(DECISION_TAG, "{}"))
    if earlier.get("case") == case:
        decision = Decision(earlier["promoted"], earlier["reason"], earlier["figures"])
    else:
        tuning = Tuning.load(workspace.tuning)
        # Judged as registered: a version keeps the card that it was given then.
        card = Card(**json.loads(tags[CARD_TAG]))
        challenger = Contender(tuning.untouched(read_samples(workspace.scores("validation"))), card)
        rival = _rescore(registry, champion, challenger, workspace, params) if champion else None
        decision = decide(challenger, rival, tags[PICKER_TAG], params.registry.min_problems)
        record = asdict(decision) | {"champion": champion, "case": case}
        client.set_model_version_tag(registry.name, version, DECISION_TAG, json.dumps(record))

    if decision.promoted:
        # MLflow has no compare-and-swap. Looking again narrows the race from minutes to milliseconds.
        if registry.aliases().get(CHAMPION) != champion:
            raise RunError("The champion changed during the comparison. Run again to compare with the new one.")
        client.set_registered_model_alias(registry.name, CHAMPION, version)
    return decision


def _rescore(
    registry: Registry, version: str, challenger: Contender, workspace: Workspace, params: Params
) -> Contender:
    """The champion on the challenger's very samples: its recorded figures may be from other data."""
    from prmflow.reward.loading import load_folder

    ids = challenger.rankings()
    trees = [tree for tree in read_trees(workspace.samples("validation")) if tree.problem.id in ids]
    with registry.checkpoint(version) as folder:
        champion = load_folder(folder)
        return Contender(list(score_trees(trees, get_domain(params), champion, "score the champion")), champion.card)
