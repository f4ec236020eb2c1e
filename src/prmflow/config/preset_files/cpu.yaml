# A measured gain on 2 CPU cores in an hour: a 360M policy, a head on a frozen SmolLM3-3B. Give it MAWPS with --data.
prepare:
  validation_share: 0.12
  test_share: 0.2
  limit: {train: 160, validation: 80, test: 160, extra: 300}
policy: {max_tokens: 96}
generate:
  samples: {train: 4, validation: 8, test: 8, extra: 8}
annotate:
  budget: 8
  rollouts_per_probe: 4
  mutation: {right_solutions: 1}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM3-3B
  loss: visit_weighted
  frozen: {depths: [0.56]}
evaluate: {aggregation: min, tuning_share: 0.1}
search: {method: none}
