"""Runs a stage, and writes down which parameters and which of the pipeline's files it reads."""

import json
import runpy
import sys
from pathlib import Path

from prmflow.config.section import Section
from prmflow.workspace.folder import Workspace

# These refuse a run or place it on GPUs, and shape no output.
CHECKS = ("workspace/preflight.py", "workspace/gpu_plan.py", "workspace/migration.py", "dvc/dependencies.py")
keys, files, names = set(), set(), {}


def is_a_check():
    frame = sys._getframe(2)
    if frame.f_code.co_name == "run_stage":
        return True
    while frame and frame.f_code.co_name != "refuse_conflicts" and not frame.f_code.co_filename.endswith(CHECKS):
        frame = frame.f_back
    return frame is not None


def name_sections(section, prefix=""):
    for field, value in vars(section).items():
        if isinstance(value, Section):
            name_sections(value, f"{prefix}{field}.")
    names[id(section)] = prefix, section
    return section


def read_attribute(section, field):
    value = object.__getattribute__(section, field)
    if id(section) in names and not is_a_check():
        prefix = names[id(section)][0]
        if field == "model_dump" or (field in type(section).model_fields and not isinstance(value, Section)):
            keys.add(f"{prefix}{field}".removesuffix(".model_dump"))
    return value


def on_event(event, arguments):
    if event == "open" and isinstance(arguments[0], str | Path) and arguments[1] == "r":
        path = Path(arguments[0]).absolute()
        if any(path.is_relative_to(Path.cwd() / folder) for folder in ("outputs", "metrics")) and not is_a_check():
            files.add(path.relative_to(Path.cwd()).as_posix())


if __name__ == "__main__":
    _, report, stage, *arguments = sys.argv
    read_params = Workspace.params
    Workspace.params = lambda workspace: name_sections(read_params(workspace))
    Section.__getattribute__ = read_attribute
    sys.addaudithook(on_event)
    sys.argv = [stage, *arguments]
    runpy.run_module(f"prmflow.stages.{stage}", run_name="__main__")
    read = {"params": sorted(keys), "files": sorted(each for each in files if ".draft" not in each)}
    Path(report).write_text(json.dumps(read))
