# GSM8K on GPUs: Qwen2.5-1.5B-Instruct as the policy, Qwen2.5-Math-1.5B-Instruct as the backbone.
# Labels need a policy that is often wrong, and larger ones solve nearly all of GSM8K's training set.
prepare: {hub: ["openai/gsm8k:main"], validation_share: 0.1, test_share: 0}
policy: {model: Qwen/Qwen2.5-1.5B-Instruct, prompt: chat, steps: paragraph, temperature: 0.8, max_tokens: 768}
generate:
  samples: {train: 16, validation: 32, test: 32}
annotate: {budget: 128}
train:
  backbone: Qwen/Qwen2.5-Math-1.5B-Instruct
  min_visits: 2
  epochs: 1
  batch_size: 16
  learning_rate: 1.0e-5
  head_learning_rate: 1.0e-4
  max_length: 2048
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
search: {beams: 4, max_steps: 20}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
