# A whole run on 2 CPU cores in minutes: a 360M policy, a linear head on a frozen 1.7B model, built-in problems.
prepare:
  validation_share: 0.25
  limit: {train: 40, validation: 32, test: 32}
policy: {max_tokens: 96}
generate:
  samples: {train: 4, validation: 5, test: 0} # The gate reads only validation.
annotate:
  budget: 8
  rollouts_per_probe: 4
  mutation: {mutants_per_line: 3, right_solutions: 1}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct
  loss: hard
  stop_at_first_error: true
  # Only this model's last layer shows whether a sum is right.
  frozen: {depths: [1], question: null}
evaluate: {aggregation: min, tuning_share: 0.1}
search: {method: none, split: validation, problems: 8, max_steps: 5, aggregation: min}
registry: {min_problems: 12}
