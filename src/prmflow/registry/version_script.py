"""The script that MLflow stores with each version, and runs to load it.

Where a later prmflow is imported already, that one is used in place of the version's copy. So it names nothing else.
"""

from mlflow.models import set_model

from prmflow.pyfunc import RewardPyfunc

set_model(RewardPyfunc())
