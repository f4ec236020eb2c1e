# A measured gain on 2 CPU cores in under 2 hours: a 360M policy and reward model. Give it MAWPS with --data.
prepare:
  validation_share: 0.12
  test_share: 0.2
  limit: {train: 800, validation: 200, extra: 100}
policy: {max_tokens: 96}
generate:
  samples: {train: 4, validation: 8, test: 8, extra: 8}
annotate: {method: outcome}
train: {backbone: HuggingFaceTB/SmolLM2-360M-Instruct, view: math, batch_size: 4, learning_rate: 4.0e-5}
evaluate: {tuning_share: 0.25, bf16: true}
search: {method: none}
