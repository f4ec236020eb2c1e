"""Run as a script: loads a registered version as its users would, and scores the solutions on standard input.

It imports nothing of prmflow, so that the code which runs is the version's own copy.
"""

import gc
import json
import sys
import time

import mlflow
import pandas as pd

if __name__ == "__main__":
    gc.set_threshold(50_000)  # Loading imports torch, which is slowed by frequent collections.
    model, scores, seconds = mlflow.pyfunc.load_model(sys.argv[1]), [], []
    for solution in json.load(sys.stdin):
        frame, started = pd.DataFrame([solution], columns=["problem", "steps"]), time.perf_counter()
        scores.append(list(model.predict(frame)["scores"][0]))
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"scores": scores, "seconds": seconds}))
    gc.freeze()
