# HGS-PRM (Ma et al., 2023) on GPUs: a backbone tuned on MATH, three classes from PRM800K, greedy search that backtracks.
# The paper has LLaMA-7B and WizardMath-13B; these are open models of today. The bandwidth and iterations are ours.
prepare:
  hub: ["Birchlabs/openai-prm800k-stepwise-critic", "nlile/hendrycks-MATH-benchmark"]
  validation_share: 0.03
  test_share: 0
policy: {model: Qwen/Qwen2.5-7B-Instruct, prompt: chat, steps: paragraph, max_tokens: 2048}
generate:
  samples: {train: 0, validation: 16, test: 16}
train:
  backbone: Qwen/Qwen2.5-7B
  tune_epochs: 2
  loss: three_class
  epochs: 1
  batch_size: 32
  learning_rate: 5.0e-6
  head_learning_rate: 1.0e-4
  max_length: 4096
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
search: {method: hgs, candidates: 5, iterations: 100, max_steps: 40, aggregation: min, accept: 0, temperature: 0.1}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
