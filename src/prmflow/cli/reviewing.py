"""`prmflow review`."""

from prmflow.config.hub import ModelSource
from prmflow.pages.review.site import serve
from prmflow.registry.choice import ModelChoice
from prmflow.workspace.folder import Workspace


def review(model: str | None, port: int | None) -> None:
    workspace = Workspace.current()
    choice = ModelChoice(workspace, model)
    # The model loads behind the page, so a wrong name is caught here.
    if model is not None and not choice.is_url and choice.registered() is None:
        ModelSource(model, "main", "--model").check()
    serve(workspace, model, port)
