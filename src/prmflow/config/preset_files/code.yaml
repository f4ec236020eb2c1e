# Python on 2 CPU cores, in an hour or two: three classes from MBPP's mutants, and line-by-line search on HumanEval.
domain: code
prepare:
  hub: ["google-research-datasets/mbpp:full", "openai/openai_humaneval"]
  validation_share: 0.1
  test_share: 0
  limit: {validation: 64, test: 120}
policy: {temperature: 0.5, max_tokens: 192}
generate:
  samples: {train: 0, validation: 6, test: 2, extra: 4}
annotate: {method: mutation}
train: {loss: three_class, epochs: 1, batch_size: 4, learning_rate: 1.0e-4}
evaluate: {tuning_share: 0.25}
search:
  method: hgs
  also: [beam, best_of_n]
  greedy: true
  split: extra
  beams: 1
  max_steps: 20
  iterations: 48
  aggregation: min
  accept: 0
registry: {min_problems: 12}
runtime: {concurrency: 32} # So that the prompts of all problems in progress stay cached.
