"""Records what a release wrote and answered, for test_interface.py and test_released_workspace.py.

Each release gets a folder of its own under tests/fixtures, which then never changes. From the checkout's root:

    PYTHONPATH=tests .venv/bin/python -m compatibility.record_release af8c1fd tests/fixtures/release-2

The release's code runs in the present environment, with the simulated policy's server. It registers three versions: the
first becomes the champion, the second is refused, and the third, a warm start from the first, takes over. One thing is
not the release's own work: since trained weights cannot be committed, each time that it has trained they are replaced
with `formula_weights`, before it evaluates and registers them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from compatibility.archive import pack
from compatibility.releases import json_values
from compatibility.serving import served
from compatibility.weights import formula_weights
from support import TESTS
from support.commands import set_options
from support.server import serving
from support.simulated import MISTAKE
from support.small import FINE_TUNED, PROBLEMS, write_problems
from support.tiny import tiny_config, tiny_tokenizer

SETTINGS = FINE_TUNED | {
    "policy.model": "simulated",
    "prepare.near_duplicate": 1,
    "prepare.limit.train": 12,
    "prepare.limit.validation": 40,
    "prepare.limit.test": 6,
    "train.backbone": "backbone",
    "train.epochs": 1,
    "generate.samples.validation": 8,
    "generate.samples.test": 8,
    "search.method": "beam",
    "search.split": "test",
    "search.problems": 2,
}
ALERTNESS = (2, 0, 128)
"""Of each version: how much a planted mistake lowers its scores."""
COMMANDS = (
    "models list --json",
    "models history --json --name prm",
    "score inputs/solutions.jsonl",
    "score inputs/solutions.jsonl --model models:/prm/1",
    "score inputs/solutions.jsonl --model models:/prm@challenger",
    "score inputs/solutions.jsonl --model outputs/model",
    "evaluate inputs/labels.jsonl --json",
    "evaluate inputs/labels.jsonl --json --threshold 0.5 --limit 2",
    "evaluate inputs/logged.jsonl --json",
    "grade inputs/responses.jsonl --domain math",
    "data show inputs/logged.jsonl --json --set prepare.question_column=problem",
)
CONVERSIONS = ("trl", "math-shepherd", "processbench")


def record(commit, fixture, scratch, server):
    source, root = scratch / "release", scratch / "workspace"
    check_out(commit, source)
    os.environ.update(PYTHONPATH=str(source / "src"), DVC_SITE_CACHE_DIR=str(scratch / "dvc"), HF_HUB_OFFLINE="1")
    for role in ("AUTHOR", "COMMITTER"):
        os.environ.update({f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@localhost"})
    os.environ.update(LOGNAME="user", OMP_NUM_THREADS="1")

    python("-m", "prmflow", "init", root, cwd=scratch)
    recipes = register_versions(root, server)
    write_inputs(root / "inputs")
    fixture.mkdir(parents=True)
    pack(root, fixture / "workspace.tar.xz", recipes, server.url, [scratch, sys.prefix, TESTS.parent])

    answers = {"commands": {line: python("-m", "prmflow", *line.split(), cwd=root) for line in COMMANDS}}
    answers["commands"] = {line: json_values(output) for line, output in answers["commands"].items()}
    answers["conversions"] = {name: converted(root, name) for name in CONVERSIONS}
    interface = json.loads(python(Path(__file__).with_name("interface.py"), cwd=scratch))
    with served(root, scratch / "serve.log") as url:
        answers["requests"] = [
            {"route": route, "body": body, "reply": httpx.post(url + route, json=body, timeout=60).json()}
            for route, body in requests()
        ]
        openapi = httpx.get(f"{url}/openapi.json").json()
    presets = [line.split()[0] for line in python("-m", "prmflow", "init", "--list", cwd=scratch).splitlines()]
    for name, content in (("interface", interface | {"presets": presets}), ("answers", answers), ("openapi", openapi)):
        (fixture / f"{name}.json").write_text(one_entry_a_line(content))
    examples = re.findall(r"```python\n(.*?)```", (source / "docs/extending.md").read_text(), re.DOTALL)
    (fixture / "documented_plugins.txt").write_text("\n\n".join(examples))


def check_out(commit, folder):
    """Laid out as an installed package is."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=TESTS.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for package in ("stages", "flows"):
        shutil.copytree(folder / package, folder / "src/prmflow" / package)


def python(*arguments, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env=os.environ | {"PATH": path}, text=True)


def register_versions(root, server):
    """Returns the recipes of all weights in the workspace."""
    tokenizer, recipes = tiny_tokenizer(), [{"seed": 0}]
    tokenizer.save_pretrained(root / "backbone")
    tiny_config(architectures=["LlamaForCausalLM"]).save_pretrained(root / "backbone")
    (root / "backbone/model.safetensors").write_bytes(formula_weights(**recipes[0]))
    write_problems(root / "data/problems.jsonl", PROBLEMS[:200])
    [token] = tokenizer.encode(MISTAKE, add_special_tokens=False)

    python("-m", "prmflow", "doctor", *set_options(SETTINGS | {"runtime.urls": [server.url]}), cwd=root)
    python("-m", "dvc", "repro", "annotate", cwd=root)
    for seed, alertness in enumerate(ALERTNESS, 1):
        recipes.append({"seed": seed, "mistake_token": token, "alertness": alertness})
        backbone = "models:/prm/1" if seed == len(ALERTNESS) else "backbone"
        python("-m", "prmflow", "doctor", *set_options({"train.seed": seed, "train.backbone": backbone}), cwd=root)
        python("-m", "dvc", "repro", "--no-commit", "--no-run-cache", "train", cwd=root)
        newest = max(root.glob("outputs/*/model.safetensors"), key=lambda file: file.stat().st_mtime)
        newest.write_bytes(formula_weights(**recipes[-1]))
        python("-m", "dvc", "commit", "--force", "train", cwd=root)
        print(python("-m", "prmflow", "run", cwd=root))
    return recipes


def solutions(problem):
    """A right one, and one that goes wrong at its second step."""
    right = [f"So, {step}" for step in problem.extra["steps"][:-1]]
    wrong = [right[0], right[1].replace("So", MISTAKE), *right[2:]]
    return [*right, f"The answer is {problem.answer}."], [*wrong, "The answer is 0."]


def write_inputs(folder):
    files = {"solutions": [], "labels": [], "logged": [], "responses": []}
    for problem in PROBLEMS[-3:]:
        for steps, label in zip(solutions(problem), (-1, 1), strict=True):
            question, response = {"problem": problem.question}, {"response": "\n".join(steps)}
            files["solutions"].append(question | {"steps": steps})
            files["labels"].append(question | {"steps": steps, "label": label})
            files["logged"].append(question | {"answer": problem.answer} | response)
            files["responses"].append({"gold": problem.answer} | response)
    folder.mkdir()
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def requests():
    question, (right, wrong) = PROBLEMS[-1].question, solutions(PROBLEMS[-1])
    yield "/v1/score", {"problem": question, "steps": wrong}
    yield "/v1/rerank", {"problem": question, "candidates": [wrong, right, right[:1]]}


def converted(root, name):
    python("-m", "prmflow", "data", "convert", "inputs/labels.jsonl", f"{name}.jsonl", "--to", name, cwd=root)
    return json_values((root / f"{name}.jsonl").read_text())


def one_entry_a_line(sections):
    """JSON that is neither one line nor thousands."""
    parts = []
    for name, section in sections.items():
        text = json.dumps(section)
        if isinstance(section, dict):
            entries = [f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items()]
            text = "{\n" + ",\n".join(entries) + "\n  }"
        parts.append(f"  {json.dumps(name)}: {text}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving("simulated") as policy:
        record(sys.argv[1], Path(sys.argv[2]).resolve(), Path(folder).resolve(), policy)
