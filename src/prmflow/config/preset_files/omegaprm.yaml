# OmegaPRM (Luo et al., 2024) on GPUs: binary search over equal spans, soft labels, a weighted vote on MATH-500.
# The paper's Gemma 2 27B, here the instruction-tuned one, is gated on the Hub: accept its terms and set HF_TOKEN.
prepare: {hub: ["nlile/hendrycks-MATH-benchmark"], validation_share: 0.06, test_share: 0}
policy: {model: google/gemma-2-27b-it, prompt: chat, steps: line, max_tokens: 1024}
generate:
  samples: {train: 32, validation: 64, test: 64}
annotate: {method: omegaprm, rollouts_per_probe: 8, spans: 16, budget: 4000} # 100 searches of up to 5 probes
train:
  backbone: google/gemma-2-27b-it
  loss: soft
  min_visits: 2
  epochs: 1
  batch_size: 32
  learning_rate: 2.0e-6
  head_learning_rate: 1.0e-4
  max_length: 2048
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  zero_stage: auto
evaluate: {aggregation: product}
search: {method: none}
registry: {min_problems: 100}
runtime: {engine: vllm, concurrency: 512}
