# Let's Verify Step by Step (Lightman et al., 2023) on GPUs: three classes from PRM800K, up to the first error, best-of-N.
# The paper's models are not public. `annotate` holds its synthetic labeller and its active learning, which take effect
# once generate.samples.train is raised and annotate.select.model names a selector.
prepare:
  hub: ["Birchlabs/openai-prm800k-stepwise-critic", "nlile/hendrycks-MATH-benchmark"]
  validation_share: 0.03
  test_share: 0
policy: {model: Qwen/Qwen2.5-7B-Instruct, prompt: chat, steps: line, temperature: 1.0, max_tokens: 2048}
generate:
  samples: {train: 0, validation: 64, test: 1860}
annotate:
  method: teacher
  teacher: {model: Qwen/Qwen2.5-Math-PRM-7B, threshold: 0.2}
  select: {method: active, solutions: 10, wrong_share: 0.8}
train:
  backbone: Qwen/Qwen2.5-Math-7B-Instruct
  loss: three_class
  stop_at_first_error: true
  epochs: 2
  batch_size: 32
  learning_rate: 2.0e-6
  head_learning_rate: 1.0e-4
  max_length: 4096
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
evaluate: {aggregation: product, neutral: positive}
search: {method: none}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
