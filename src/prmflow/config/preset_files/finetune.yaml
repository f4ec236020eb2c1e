# The GPU presets in small: DeepSpeed fine-tunes a 135M model on 2 CPU cores, and it guides a beam search.
prepare:
  builtin: 200
  validation_share: 0.25
  test_share: 0.05
  limit: {train: 160, validation: 60, test: 32}
policy: {max_tokens: 96}
generate:
  samples: {train: 2, validation: 6, test: 0} # The gate reads only validation.
annotate:
  budget: 4
  rollouts_per_probe: 4
  mutation: {mutants_per_line: 2, right_solutions: 1}
train:
  backbone: HuggingFaceTB/SmolLM2-135M-Instruct
  loss: chain
  epochs: 2
  batch_size: 1
  learning_rate: 1.0e-4
evaluate: {aggregation: min, tuning_share: 0.15}
search: {split: validation, problems: 8, max_steps: 5}
registry: {min_problems: 12}
