# Step-level reward models (Ma et al., 2024) on GPUs: MCTS over thoughts and expressions, pairs, math only, beam search.
# Llama 3 is gated on the Hub: accept its terms and set HF_TOKEN.
prepare: {hub: ["openai/gsm8k:main", "nlile/hendrycks-MATH-benchmark"], validation_share: 0.05, test_share: 0}
policy:
  model: meta-llama/Meta-Llama-3-8B-Instruct
  steps: thought_expression
  temperature: 1.3
  expression_temperature: 0.7
  max_tokens: 1024
generate:
  samples: {train: 1, validation: 16, test: 16}
annotate:
  method: mcts
  filter: none
  budget: 3500 # 500 iterations of one expansion and one rollout
  cut_rollouts: wrong
  mcts: {iterations: 500, candidates: 6, max_depth: 8}
train:
  backbone: deepseek-ai/deepseek-math-7b-base
  view: math
  loss: pairwise
  pair_gap: 0.7
  epochs: 2
  batch_size: 32
  learning_rate: 1.41e-5
  head_learning_rate: 1.41e-5
  warmup: 0.03
  weight_decay: 0.1
  max_length: 2048
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
search: {method: beam, beams: 1, candidates: 5, max_steps: 8, aggregation: last, temperature: 0.7, expression_temperature: 0}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
