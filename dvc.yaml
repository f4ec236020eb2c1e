# Written by `make generated` from src/prmflow/workspace/pipeline.yaml and the stages' imports.
# prmflow's pipeline, format 1. `dvc repro` runs what is stale; `prmflow run` also registers the model.
stages:
  prepare:
    cmd: python -m prmflow.stages.prepare
    deps:
      - ${prepare.data}
      - src/prmflow/config/annotation.py
      - src/prmflow/config/code.py
      - src/prmflow/config/conflicts.py
      - src/prmflow/config/document.py
      - src/prmflow/config/evaluation.py
      - src/prmflow/config/params.py
      - src/prmflow/config/preparation.py
      - src/prmflow/config/registry.py
      - src/prmflow/config/runtime.py
      - src/prmflow/config/sampling.py
      - src/prmflow/config/section.py
      - src/prmflow/config/training.py
      - src/prmflow/data
      - src/prmflow/data/labels
      - src/prmflow/domains/__init__.py
      - src/prmflow/domains/answers.py
      - src/prmflow/domains/code.py
      - src/prmflow/domains/domain.py
      - src/prmflow/domains/equivalence.py
      - src/prmflow/domains/exact.py
      - src/prmflow/domains/math.py
      - src/prmflow/domains/notation.py
      - src/prmflow/domains/quantities.py
      - src/prmflow/domains/symbolic.py
      - src/prmflow/errors.py
      - src/prmflow/files.py
      - src/prmflow/models/pins.py
      - src/prmflow/models/source.py
      - src/prmflow/nodes.py
      - src/prmflow/plugins.py
      - src/prmflow/problem.py
      - src/prmflow/processes.py
      - src/prmflow/programs/bubblewrap.py
      - src/prmflow/programs/runner.py
      - src/prmflow/programs/sandbox.py
      - src/prmflow/programs/source.py
      - src/prmflow/programs/suites.py
      - src/prmflow/programs/syscalls.py
      - src/prmflow/progress.py
      - src/prmflow/steps.py
      - src/prmflow/tree.py
      - src/prmflow/workspace/layout.py
      - src/prmflow/workspace/sources.py
      - stages/entry.py
      - stages/prepare.py
    params: [domain, code, prepare, algorithms.prepare]
    outs:
      - outputs/sources
      - outputs/problems/train.jsonl
      - outputs/problems/validation.jsonl
      - outputs/problems/test.jsonl
      - outputs/problems/extra.jsonl
      - outputs/problems/skipped.jsonl
      - outputs/imported/train.jsonl
      - outputs/imported/validation.jsonl
      - outputs/imported/test.jsonl
      - outputs/imported/extra.jsonl
    metrics: [metrics/prepare.json]

  generate:
    foreach: [train, validation, test, extra]
    do:
      cmd: python -m prmflow.stages.generate ${item}
      deps:
        - outputs/problems/${item}.jsonl
        - src/prmflow/config/annotation.py
        - src/prmflow/config/code.py
        - src/prmflow/config/conflicts.py
        - src/prmflow/config/document.py
        - src/prmflow/config/evaluation.py
        - src/prmflow/config/params.py
        - src/prmflow/config/preparation.py
        - src/prmflow/config/registry.py
        - src/prmflow/config/runtime.py
        - src/prmflow/config/sampling.py
        - src/prmflow/config/section.py
        - src/prmflow/config/training.py
        - src/prmflow/domains/__init__.py
        - src/prmflow/domains/answers.py
        - src/prmflow/domains/code.py
        - src/prmflow/domains/domain.py
        - src/prmflow/domains/equivalence.py
        - src/prmflow/domains/exact.py
        - src/prmflow/domains/grading.py
        - src/prmflow/domains/math.py
        - src/prmflow/domains/notation.py
        - src/prmflow/domains/quantities.py
        - src/prmflow/domains/symbolic.py
        - src/prmflow/errors.py
        - src/prmflow/files.py
        - src/prmflow/models/attention.py
        - src/prmflow/models/gpus.py
        - src/prmflow/models/hardware.py
        - src/prmflow/models/limits.py
        - src/prmflow/models/pins.py
        - src/prmflow/models/prefixes.py
        - src/prmflow/models/prepacking.py
        - src/prmflow/models/shape.py
        - src/prmflow/models/source.py
        - src/prmflow/models/token_cache.py
        - src/prmflow/nodes.py
        - src/prmflow/planning
        - src/prmflow/plugins.py
        - src/prmflow/policy/census.py
        - src/prmflow/policy/code.py
        - src/prmflow/policy/concurrency.py
        - src/prmflow/policy/decoder.py
        - src/prmflow/policy/embedded.py
        - src/prmflow/policy/endpoint.py
        - src/prmflow/policy/fleet.py
        - src/prmflow/policy/prompt.py
        - src/prmflow/policy/protocol.py
        - src/prmflow/policy/remote.py
        - src/prmflow/policy/replicas.py
        - src/prmflow/policy/sampler.py
        - src/prmflow/policy/server.py
        - src/prmflow/policy/slots.py
        - src/prmflow/policy/solutions.py
        - src/prmflow/policy/store.py
        - src/prmflow/policy/writers.py
        - src/prmflow/problem.py
        - src/prmflow/processes.py
        - src/prmflow/programs/bubblewrap.py
        - src/prmflow/programs/runner.py
        - src/prmflow/programs/sandbox.py
        - src/prmflow/programs/source.py
        - src/prmflow/programs/syscalls.py
        - src/prmflow/progress.py
        - src/prmflow/steps.py
        - src/prmflow/tree.py
        - src/prmflow/workspace/layout.py
        - src/prmflow/workspace/refill.py
        - src/prmflow/workspace/supply.py
        - stages/entry.py
        - stages/generate.py
      params: [domain, code, policy, "generate.samples.${item}", "generate.logged.${item}", algorithms.generate]
      outs:
        - outputs/samples/${item}.jsonl
      metrics:
        - metrics/generate-${item}.json

  annotate:
    cmd: python -m prmflow.stages.annotate
    deps:
      - outputs/samples/train.jsonl
      - src/prmflow/annotate
      - src/prmflow/config/annotation.py
      - src/prmflow/config/code.py
      - src/prmflow/config/conflicts.py
      - src/prmflow/config/document.py
      - src/prmflow/config/evaluation.py
      - src/prmflow/config/params.py
      - src/prmflow/config/preparation.py
      - src/prmflow/config/registry.py
      - src/prmflow/config/runtime.py
      - src/prmflow/config/sampling.py
      - src/prmflow/config/section.py
      - src/prmflow/config/training.py
      - src/prmflow/domains/__init__.py
      - src/prmflow/domains/answers.py
      - src/prmflow/domains/code.py
      - src/prmflow/domains/domain.py
      - src/prmflow/domains/equivalence.py
      - src/prmflow/domains/exact.py
      - src/prmflow/domains/grading.py
      - src/prmflow/domains/math.py
      - src/prmflow/domains/notation.py
      - src/prmflow/domains/quantities.py
      - src/prmflow/domains/symbolic.py
      - src/prmflow/errors.py
      - src/prmflow/files.py
      - src/prmflow/models
      - src/prmflow/nodes.py
      - src/prmflow/planning
      - src/prmflow/plugins.py
      - src/prmflow/policy/code.py
      - src/prmflow/policy/concurrency.py
      - src/prmflow/policy/decoder.py
      - src/prmflow/policy/embedded.py
      - src/prmflow/policy/endpoint.py
      - src/prmflow/policy/fleet.py
      - src/prmflow/policy/judge.py
      - src/prmflow/policy/prompt.py
      - src/prmflow/policy/protocol.py
      - src/prmflow/policy/remote.py
      - src/prmflow/policy/replicas.py
      - src/prmflow/policy/sampler.py
      - src/prmflow/policy/server.py
      - src/prmflow/policy/slots.py
      - src/prmflow/policy/store.py
      - src/prmflow/policy/writers.py
      - src/prmflow/problem.py
      - src/prmflow/processes.py
      - src/prmflow/programs/bubblewrap.py
      - src/prmflow/programs/mutants.py
      - src/prmflow/programs/runner.py
      - src/prmflow/programs/sandbox.py
      - src/prmflow/programs/source.py
      - src/prmflow/programs/syscalls.py
      - src/prmflow/progress.py
      - src/prmflow/reward/card.py
      - src/prmflow/reward/encoder.py
      - src/prmflow/reward/incremental.py
      - src/prmflow/reward/layouts.py
      - src/prmflow/reward/live.py
      - src/prmflow/reward/loading.py
      - src/prmflow/reward/network.py
      - src/prmflow/reward/packing.py
      - src/prmflow/reward/passes.py
      - src/prmflow/reward/pooling.py
      - src/prmflow/reward/protocol.py
      - src/prmflow/reward/views.py
      - src/prmflow/reward/workers.py
      - src/prmflow/steps.py
      - src/prmflow/tree.py
      - src/prmflow/uct.py
      - src/prmflow/workspace/layout.py
      - src/prmflow/workspace/refill.py
      - src/prmflow/workspace/supply.py
      - stages/annotate.py
      - stages/entry.py
    params: [domain, code, policy, annotate, algorithms.annotate]
    outs: [outputs/labels.jsonl]
    metrics: [metrics/annotate.json]

  train:
    cmd: python -m prmflow.stages.train
    deps:
      - outputs/labels.jsonl
      - outputs/imported/train.jsonl
      - src/prmflow/config/annotation.py
      - src/prmflow/config/code.py
      - src/prmflow/config/conflicts.py
      - src/prmflow/config/document.py
      - src/prmflow/config/evaluation.py
      - src/prmflow/config/params.py
      - src/prmflow/config/preparation.py
      - src/prmflow/config/registry.py
      - src/prmflow/config/runtime.py
      - src/prmflow/config/sampling.py
      - src/prmflow/config/section.py
      - src/prmflow/config/training.py
      - src/prmflow/data/labels/solutions.py
      - src/prmflow/errors.py
      - src/prmflow/files.py
      - src/prmflow/models
      - src/prmflow/nodes.py
      - src/prmflow/planning/memory.py
      - src/prmflow/planning/training.py
      - src/prmflow/problem.py
      - src/prmflow/processes.py
      - src/prmflow/progress.py
      - src/prmflow/reward/card.py
      - src/prmflow/reward/encoder.py
      - src/prmflow/reward/network.py
      - src/prmflow/reward/packing.py
      - src/prmflow/reward/passes.py
      - src/prmflow/reward/pooling.py
      - src/prmflow/reward/protocol.py
      - src/prmflow/reward/views.py
      - src/prmflow/steps.py
      - src/prmflow/training
      - src/prmflow/training/frozen
      - src/prmflow/tree.py
      - src/prmflow/workspace/layout.py
      - src/prmflow/workspace/supply.py
      - stages/entry.py
      - stages/train.py
    params: [domain, train, policy.thinking, algorithms.train]
    outs: [outputs/model, metrics/plots/loss.json]
    metrics: [metrics/train.json]

  evaluate:
    cmd: python -m prmflow.stages.evaluate
    deps:
      - outputs/model
      - outputs/labels.jsonl
      - outputs/imported/train.jsonl
      - outputs/samples/validation.jsonl
      - outputs/samples/test.jsonl
      - outputs/samples/extra.jsonl
      - outputs/imported/validation.jsonl
      - outputs/imported/test.jsonl
      - outputs/imported/extra.jsonl
      - src/prmflow/annotate/annotation.py
      - src/prmflow/annotate/mutation.py
      - src/prmflow/annotate/slips.py
      - src/prmflow/config/annotation.py
      - src/prmflow/config/code.py
      - src/prmflow/config/conflicts.py
      - src/prmflow/config/document.py
      - src/prmflow/config/evaluation.py
      - src/prmflow/config/params.py
      - src/prmflow/config/preparation.py
      - src/prmflow/config/registry.py
      - src/prmflow/config/runtime.py
      - src/prmflow/config/sampling.py
      - src/prmflow/config/section.py
      - src/prmflow/config/training.py
      - src/prmflow/data/labels/solutions.py
      - src/prmflow/domains/__init__.py
      - src/prmflow/domains/answers.py
      - src/prmflow/domains/code.py
      - src/prmflow/domains/domain.py
      - src/prmflow/domains/equivalence.py
      - src/prmflow/domains/exact.py
      - src/prmflow/domains/math.py
      - src/prmflow/domains/notation.py
      - src/prmflow/domains/quantities.py
      - src/prmflow/domains/symbolic.py
      - src/prmflow/errors.py
      - src/prmflow/evaluation/baseline.py
      - src/prmflow/evaluation/cases.py
      - src/prmflow/evaluation/classes.py
      - src/prmflow/evaluation/diagnostics.py
      - src/prmflow/evaluation/first_errors.py
      - src/prmflow/evaluation/intervals.py
      - src/prmflow/evaluation/measures.py
      - src/prmflow/evaluation/samples.py
      - src/prmflow/evaluation/scoring.py
      - src/prmflow/evaluation/step_metrics.py
      - src/prmflow/evaluation/tuning.py
      - src/prmflow/evaluation/votes.py
      - src/prmflow/files.py
      - src/prmflow/models
      - src/prmflow/nodes.py
      - src/prmflow/planning/memory.py
      - src/prmflow/planning/places.py
      - src/prmflow/planning/serving.py
      - src/prmflow/planning/training.py
      - src/prmflow/plugins.py
      - src/prmflow/policy/concurrency.py
      - src/prmflow/policy/protocol.py
      - src/prmflow/problem.py
      - src/prmflow/processes.py
      - src/prmflow/programs/bubblewrap.py
      - src/prmflow/programs/mutants.py
      - src/prmflow/programs/runner.py
      - src/prmflow/programs/sandbox.py
      - src/prmflow/programs/source.py
      - src/prmflow/programs/syscalls.py
      - src/prmflow/progress.py
      - src/prmflow/reward/card.py
      - src/prmflow/reward/encoder.py
      - src/prmflow/reward/layouts.py
      - src/prmflow/reward/loading.py
      - src/prmflow/reward/network.py
      - src/prmflow/reward/packing.py
      - src/prmflow/reward/passes.py
      - src/prmflow/reward/pooling.py
      - src/prmflow/reward/protocol.py
      - src/prmflow/reward/views.py
      - src/prmflow/reward/workers.py
      - src/prmflow/steps.py
      - src/prmflow/training/backbone.py
      - src/prmflow/training/frozen/backbone.py
      - src/prmflow/training/frozen/export.py
      - src/prmflow/training/frozen/prompt.py
      - src/prmflow/training/frozen/scorer.py
      - src/prmflow/training/frozen/store.py
      - src/prmflow/tree.py
      - src/prmflow/workspace/layout.py
      - src/prmflow/workspace/scorer.py
      - stages/entry.py
      - stages/evaluate.py
    params: [domain, code, annotate.method, annotate.mutation, train, evaluate, algorithms.evaluate]
    outs:
      - outputs/tuning.json
      - outputs/scores/validation.jsonl
      - outputs/scores/test.jsonl
      - metrics/plots/validation.json
      - metrics/plots/test.json
    metrics: [metrics/evaluate.json, metrics/steps.json]

  search:
    cmd: python -m prmflow.stages.search
    deps:
      - outputs/model
      - outputs/samples/${search.split}.jsonl
      - src/prmflow/config/annotation.py
      - src/prmflow/config/code.py
      - src/prmflow/config/conflicts.py
      - src/prmflow/config/document.py
      - src/prmflow/config/evaluation.py
      - src/prmflow/config/params.py
      - src/prmflow/config/preparation.py
      - src/prmflow/config/registry.py
      - src/prmflow/config/runtime.py
      - src/prmflow/config/sampling.py
      - src/prmflow/config/section.py
      - src/prmflow/config/training.py
      - src/prmflow/domains/__init__.py
      - src/prmflow/domains/answers.py
      - src/prmflow/domains/code.py
      - src/prmflow/domains/domain.py
      - src/prmflow/domains/equivalence.py
      - src/prmflow/domains/exact.py
      - src/prmflow/domains/grading.py
      - src/prmflow/domains/math.py
      - src/prmflow/domains/notation.py
      - src/prmflow/domains/quantities.py
      - src/prmflow/domains/symbolic.py
      - src/prmflow/errors.py
      - src/prmflow/evaluation/diagnostics.py
      - src/prmflow/evaluation/intervals.py
      - src/prmflow/evaluation/measures.py
      - src/prmflow/evaluation/samples.py
      - src/prmflow/evaluation/scoring.py
      - src/prmflow/evaluation/votes.py
      - src/prmflow/files.py
      - src/prmflow/models
      - src/prmflow/nodes.py
      - src/prmflow/planning
      - src/prmflow/plugins.py
      - src/prmflow/policy/code.py
      - src/prmflow/policy/concurrency.py
      - src/prmflow/policy/decoder.py
      - src/prmflow/policy/embedded.py
      - src/prmflow/policy/endpoint.py
      - src/prmflow/policy/fleet.py
      - src/prmflow/policy/prompt.py
      - src/prmflow/policy/protocol.py
      - src/prmflow/policy/remote.py
      - src/prmflow/policy/replicas.py
      - src/prmflow/policy/sampler.py
      - src/prmflow/policy/server.py
      - src/prmflow/policy/slots.py
      - src/prmflow/policy/store.py
      - src/prmflow/policy/writers.py
      - src/prmflow/problem.py
      - src/prmflow/processes.py
      - src/prmflow/programs/bubblewrap.py
      - src/prmflow/programs/runner.py
      - src/prmflow/programs/sandbox.py
      - src/prmflow/programs/source.py
      - src/prmflow/programs/syscalls.py
      - src/prmflow/progress.py
      - src/prmflow/reward/card.py
      - src/prmflow/reward/encoder.py
      - src/prmflow/reward/incremental.py
      - src/prmflow/reward/layouts.py
      - src/prmflow/reward/live.py
      - src/prmflow/reward/loading.py
      - src/prmflow/reward/network.py
      - src/prmflow/reward/packing.py
      - src/prmflow/reward/passes.py
      - src/prmflow/reward/pooling.py
      - src/prmflow/reward/protocol.py
      - src/prmflow/reward/views.py
      - src/prmflow/reward/workers.py
      - src/prmflow/search
      - src/prmflow/steps.py
      - src/prmflow/tree.py
      - src/prmflow/uct.py
      - src/prmflow/workspace/layout.py
      - src/prmflow/workspace/supply.py
      - stages/entry.py
      - stages/search.py
    params: [domain, code, policy, search, algorithms.search]
    outs: [metrics/plots/search.json]
    metrics: [metrics/search.json]

plots:
  - Training loss:
      x: step
      y: {metrics/plots/loss.json: loss}
  - Validation accuracy by samples:
      x: samples
      y: {metrics/plots/validation.json: [majority_vote, best_of_n, weighted_vote, filtered_vote, pass_at_n]}
      y_label: accuracy
  - Test accuracy by samples:
      x: samples
      y: {metrics/plots/test.json: [majority_vote, best_of_n, weighted_vote, filtered_vote, pass_at_n]}
      y_label: accuracy
  - Search beside voting:
      template: bar_horizontal
      x: accuracy
      y: {metrics/plots/search.json: method}
