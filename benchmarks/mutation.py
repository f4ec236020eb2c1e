"""How long it takes to label MBPP by mutation: `python benchmarks/mutation.py mbpp.jsonl`.

The time covers reading the file, checking each task's tests, and running every mutant in a sandbox of its own. `ratio`
is the ten minutes that this may take, over that time.
"""

import argparse
import asyncio
import json
import time
from collections import Counter

from prmflow.config.data_stages import Mutation, PrepareParams
from prmflow.config.params import Params
from prmflow.core.concurrency import for_each
from prmflow.core.errors import exit_on_error
from prmflow.core.progress import Progress
from prmflow.data.collection import collect
from prmflow.domains.code.programs import CodeDomain
from prmflow.domains.code.sandbox import CORES

ALLOWED_SECONDS = 600


def main() -> None:
    parser, params = argparse.ArgumentParser(description=__doc__), Params()
    parser.add_argument("file")
    parser.add_argument("--mutants-per-line", type=int, default=params.annotate.mutation.mutants_per_line)
    arguments = parser.parse_args()
    settings = Mutation(mutants_per_line=arguments.mutants_per_line)

    started, domain, counts = time.monotonic(), CodeDomain(params.code), Counter[str]()
    collection = collect(PrepareParams(data=arguments.file), domain)
    tasks, checked = collection.problems, time.monotonic()
    with Progress("mutate", len(tasks), "tasks") as progress:
        labelling = for_each(
            tasks,
            lambda task: domain.mutate_reference(task, settings, counts),
            lambda _: progress.advance(),
            params.runtime.concurrency,
        )
        asyncio.run(labelling)
    seconds = time.monotonic() - started

    sizes = {"tasks": len(tasks), "duplicates": collection.duplicates, "left_out": collection.skipped, **counts}
    times = {"cores": CORES, "checking_seconds": round(checked - started), "seconds": round(seconds)}
    print(json.dumps(sizes | times | {"ratio": round(ALLOWED_SECONDS / seconds, 2)}))


if __name__ == "__main__":
    with exit_on_error():
        main()
