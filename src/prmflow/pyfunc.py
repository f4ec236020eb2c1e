"""A model as MLflow's pyfunc. Registered versions import `RewardPyfunc` from here, so neither name may change."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel

from prmflow.core.errors import InputError
from prmflow.data.chat.conversation import Conversation
from prmflow.data.chat.solutions import HOW_TO_GIVE, read_solution, solution_fields
from prmflow.data.rows import Row, UnusableRowError
from prmflow.model.encoder import too_long
from prmflow.model.scores import result_of
from prmflow.registry.backbones import completed
from prmflow.serving.reward_model import RewardModel


class RewardPyfunc(PythonModel):
    _skip_type_hint_validation = True  # The version has an explicit signature.

    def load_context(self, context: Any) -> None:
        with completed(Path(context.artifacts["checkpoint"])) as folder:
            self._model = RewardModel.load(folder)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            return self._score(model_input)
        except InputError as error:  # MLflow's server passes on the message of no other kind.
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _score(self, model_input: pd.DataFrame) -> pd.DataFrame:
        # JSON turns the arrays and NaNs that pandas made of the cells back into lists and nulls.
        rows = json.loads(model_input.to_json(orient="records", double_precision=15))
        solutions = [self._read(Row(fields, f"Row {number}")) for number, fields in enumerate(rows, start=1)]
        scored, results = self._model.probabilities([(each.question, each.steps) for each in solutions]), []
        for own, probabilities in zip(solutions, scored, strict=True):
            if len(probabilities.positive) < (1 if own.is_reply else len(own.steps)):
                raise too_long(None)
            result = result_of(own.steps, probabilities, self._model.scoring, own.is_reply, own.turns_from())
            results.append(result | {"turns": result.get("turns")})
        frame = pd.DataFrame(results)
        return frame.astype(object).where(frame.notna(), None) if frame["score"].hasnans else frame

    def _read(self, row: Row) -> Conversation:
        try:
            return read_solution(solution_fields(row), self._model.scoring.split)
        except UnusableRowError as reason:
            raise InputError(f"{row.where} has {reason}. {HOW_TO_GIVE}") from None
