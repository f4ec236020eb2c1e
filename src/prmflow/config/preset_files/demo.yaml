# A whole run on 2 CPU cores in minutes: a 360M policy, a linear head on a frozen 1.7B model, built-in problems.
prepare:
  builtin: 40
  validation_share: 0.25
  test_share: 0.05
  limit: {train: 110, validation: 40, test: 32}
policy: {max_tokens: 96}
generate:
  samples: {train: 2, validation: 6, test: 0} # The gate reads only validation.
annotate:
  budget: 4
  rollouts_per_probe: 4
  mutation: {mutants_per_line: 3, right_solutions: 2}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct
  loss: chain
  # Only this model's last layer shows whether a sum is right.
  frozen: {depths: [1]}
evaluate: {aggregation: min, tuning_share: 0.1}
search: {method: hgs, accept: 0.8, split: validation, problems: 12}
registry: {min_problems: 12}
