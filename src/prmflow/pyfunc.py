"""A model as MLflow's pyfunc. Registered versions import `RewardPyfunc` from here, so neither name may change."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel

from prmflow.core.errors import InputError
from prmflow.data.chat.solutions import HOW_TO_GIVE, read_solution, solution_fields
from prmflow.data.rows import Row, UnusableRowError
from prmflow.registry.backbones import completed
from prmflow.serving.reward_model import Reading, RewardModel


class RewardPyfunc(PythonModel):
    _skip_type_hint_validation = True  # The version has an explicit signature.

    def load_context(self, context: Any) -> None:
        with completed(Path(context.artifacts["checkpoint"])) as folder:
            self._model = RewardModel.load(folder)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        # JSON turns the arrays and NaNs that pandas made of the cells back into lists and nulls.
        rows = json.loads(model_input.to_json(orient="records", double_precision=15))
        try:
            readings = [self._read(Row(fields, f"Row {number}")) for number, fields in enumerate(rows, start=1)]
            found = zip(readings, self._model.checked_probabilities(readings), strict=True)
        except InputError as error:  # MLflow's server passes on the message of no other kind.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        results = [reading.result(probabilities, self._model.scoring) for reading, probabilities in found]
        frame = pd.DataFrame([result | {"turns": result.get("turns")} for result in results])
        return frame.astype(object).where(frame.notna(), None) if frame["score"].hasnans else frame

    def _read(self, row: Row) -> Reading:
        try:
            return Reading(read_solution(solution_fields(row), self._model.scoring.split))
        except UnusableRowError as reason:
            raise InputError(f"{row.where} has {reason}. {HOW_TO_GIVE}") from None
