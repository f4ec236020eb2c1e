"""One rank that runs many training jobs, so that DeepSpeed is imported once. A job that fails leaves its traceback."""

import sys
import traceback
from pathlib import Path

from prmflow.training.launch import Job
from prmflow.training.rank import process_group, train

if __name__ == "__main__":
    with process_group():
        for file in sys.argv[1:]:
            job = Job.model_validate_json(Path(file).read_bytes())
            try:
                train(job)
            except Exception:
                job.failure(0).write_text(traceback.format_exc())
