# A step verifier on 2 CPU cores, with no sampling: a linear head on a frozen SmolLM3-3B. Give it step labels or outcomes.
prepare:
  prefer_outcomes: true
  validation_share: 0.08
  test_share: 0
  limit: {train: 150, validation: 120, steps_per_source: 1300}
generate:
  samples: {train: 0, validation: 0, test: 0, extra: 0}
annotate:
  method: mutation
  mutation: {mutants_per_line: 1}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM3-3B
  loss: chain
  frozen: {depths: [0.56]}
evaluate: {aggregation: min, tuning_share: 0.01}
search: {method: none}
registry: {metric: step_auc}
