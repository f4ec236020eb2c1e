# Learns from chat logs with outcomes or step labels, with no policy: a linear head on a frozen model.
prepare:
  prefer_outcomes: true
  validation_share: 0.25
  test_share: 0.1
policy: {steps: paragraph}
generate:
  samples: {train: 0, validation: 0, test: 0, extra: 0}
annotate: {method: outcome}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM2-360M-Instruct # `init` takes a larger one if the data leaves time for it.
  loss: chain
  max_length: 8192
  frozen: {depths: [0.56]}
evaluate: {aggregation: min, tuning_share: 0.01}
search: {method: none}
registry: {metric: step_auc, min_problems: 20}
