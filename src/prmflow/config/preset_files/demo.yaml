# A whole run on 2 CPU cores in minutes: a 360M policy, a 135M reward model, built-in problems.
prepare:
  validation_share: 0.25
  limit: {train: 40, validation: 28, test: 12}
policy: {max_tokens: 96}
generate:
  samples: {train: 4, validation: 8, test: 8}
annotate: {budget: 8, rollouts_per_probe: 4}
evaluate: {tuning_share: 0.25}
search: {problems: 4, max_steps: 5}
registry: {min_problems: 12}
