# Python on 2 CPU cores: a head on a frozen SmolLM3-3B, from MBPP's passed and failed programs and from mutants.
domain: code
prepare:
  hub: ["google-research-datasets/mbpp:full", "openai/openai_humaneval"]
  validation_share: 0.1
  test_share: 0
policy: {max_tokens: 192}
generate:
  samples: {train: 4, validation: 8, test: 8, extra: 8}
annotate:
  method: outcome
  mutation: {mutants_per_line: 1, right_solutions: 1}
train:
  mode: frozen
  backbone: HuggingFaceTB/SmolLM3-3B
  loss: chain
  frozen: {depths: [0.56]}
evaluate: {aggregation: product, tuning_share: 0.25}
search: {method: best_of_n, candidates: 8, greedy: true, split: extra, max_steps: 20}
registry: {min_problems: 12}
runtime: {concurrency: 32} # So that the prompts of all problems in progress stay cached.
