# Written by `make generated` from src/prmflow/workspace/pipeline.yaml.
# prmflow's pipeline, format 3. `dvc repro` runs what is stale; `prmflow run` also registers the model.
stages:
  prepare:
    cmd: python -m prmflow.stages.prepare
    deps:
      - ${prepare.data}
      - stages/prepare.py
      - src/prmflow/core
      - src/prmflow/data
      - src/prmflow/domains
    params: [domain, code, prepare, policy.steps, policy.step_pattern, policy.thinking, algorithms.prepare]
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
      - metrics/prepare.json

  generate:
    foreach: [train, validation, test, extra]
    do:
      cmd: python -m prmflow.stages.generate ${item}
      deps:
        - outputs/problems/${item}.jsonl
        - stages/generate.py
        - src/prmflow/domains
        - src/prmflow/sampling
      params: [domain, code, policy, "generate.samples.${item}", "generate.logged.${item}", algorithms.generate]
      outs: ["outputs/samples/${item}.jsonl", "metrics/generate-${item}.json"]

  annotate:
    cmd: python -m prmflow.stages.annotate
    deps:
      - outputs/samples/train.jsonl
      - outputs/imported/train.jsonl
      - stages/annotate.py
      - src/prmflow/annotators
      - src/prmflow/domains
      - src/prmflow/sampling
    params: [domain, code, policy, generate.samples.train, generate.logged.train, annotate, algorithms.annotate]
    outs: [outputs/labels.jsonl, metrics/annotate.json]

  train:
    cmd: python -m prmflow.stages.train
    deps:
      - outputs/labels.jsonl
      - outputs/imported/train.jsonl
      - stages/train.py
      - src/prmflow/model
      - src/prmflow/training
    params: [domain, train, policy.thinking, policy.steps, policy.step_pattern, algorithms.train]
    outs: [outputs/weights, metrics/plots/loss.json, metrics/train.json]

  evaluate:
    cmd: python -m prmflow.stages.evaluate
    deps:
      - outputs/weights
      - outputs/labels.jsonl
      - outputs/imported/train.jsonl
      - outputs/samples/validation.jsonl
      - outputs/samples/test.jsonl
      - outputs/samples/extra.jsonl
      - outputs/imported/validation.jsonl
      - outputs/imported/test.jsonl
      - outputs/imported/extra.jsonl
      - stages/evaluate.py
      - src/prmflow/evaluation
      - src/prmflow/model
      - src/prmflow/workspace/results.py
    params: [domain, code, prepare.near_duplicate, annotate.method, annotate.mutation, train, evaluate, algorithms.evaluate]
    outs:
      - outputs/model
      - outputs/tuning.json
      - outputs/scores/validation.jsonl
      - outputs/scores/test.jsonl
      - metrics/plots/validation.json
      - metrics/plots/test.json
      - metrics/evaluate.json
      - metrics/steps.json
      - metrics/robustness.json

  search:
    cmd: python -m prmflow.stages.search
    deps:
      - outputs/model
      - outputs/samples/${search.split}.jsonl
      - stages/search.py
      - src/prmflow/evaluation
      - src/prmflow/search
    params: [domain, code, prepare.near_duplicate, policy, search, algorithms.search]
    outs: [metrics/plots/search.json, metrics/search.json]

  headline:
    cmd: python -m prmflow.stages.headline
    deps: [outputs/tuning.json, metrics/evaluate.json, metrics/steps.json, metrics/robustness.json, metrics/search.json]
    metrics:
      - headline.json: {cache: false}

plots:
  - Training loss: {x: step, y: {metrics/plots/loss.json: loss}}
  - Validation accuracy by samples:
      x: samples
      y: {metrics/plots/validation.json: [majority_vote, best_of_n, weighted_vote, filtered_vote, pass_at_n]}
      y_label: accuracy
  - Test accuracy by samples:
      x: samples
      y: {metrics/plots/test.json: [majority_vote, best_of_n, weighted_vote, filtered_vote, pass_at_n]}
      y_label: accuracy
  - Search beside voting: {template: bar_horizontal, x: accuracy, y: {metrics/plots/search.json: method}}
