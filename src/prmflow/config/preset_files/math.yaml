# MATH on GPUs, tested on MATH-500: Qwen2.5-7B-Instruct as the policy, Qwen2.5-Math-7B-Instruct as the backbone.
# This copy of MATH has the split of "Let's Verify Step by Step": 12,000 training problems and MATH-500.
prepare: {hub: ["nlile/hendrycks-MATH-benchmark"], validation_share: 0.06, test_share: 0}
policy: {model: Qwen/Qwen2.5-7B-Instruct, prompt: chat, steps: paragraph, temperature: 0.8, max_tokens: 2048}
generate:
  samples: {train: 32, validation: 64, test: 64}
annotate: {budget: 256}
train:
  backbone: Qwen/Qwen2.5-Math-7B-Instruct
  min_visits: 2
  epochs: 1
  batch_size: 32
  learning_rate: 5.0e-6
  head_learning_rate: 1.0e-4
  max_length: 4096
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
search: {beams: 4, max_steps: 40}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
