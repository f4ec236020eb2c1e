# A measured gain on 2 CPU cores in an hour: a 360M policy, a head on a frozen SmolLM3-3B. Give it MAWPS with --data.
prepare:
  validation_share: 0.12
  test_share: 0.2
  limit: {train: 160, validation: 80, test: 300, extra: 300}
policy: {max_tokens: 96}
generate:
  samples: {train: 4, validation: 8, test: 8, extra: 8}
annotate:
  budget: 8
  rollouts_per_probe: 4
  filter: none # Under `chain`, a problem that is always or never solved teaches too.
  mutation: {right_solutions: 1}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM3-3B
  loss: chain
  frozen: {depths: [0.56]}
evaluate: {aggregation: min, tuning_share: 0.1}
search: {method: hgs, candidates: 8, accept: 0.8, problems: 300}
