# The parameters of the chosen methods. You can add any other that prmflow's docs/parameters.md lists.
format: 1                       # Format version of this file.
domain: math                    # How problems are prompted and graded: `math`, `code`, or an import path.

# With `domain: code`: limits on a program under test, which fails if it exceeds one.
code: {}

# The problems' sources and splits.
prepare:
  data: data                    # A file or folder of problems, logged solutions and step labels.
  hub: []                       # Hub data sets, as `NAME[:CONFIG][@REVISION]`.
  builtin: 40                   # With no data file or Hub data set: problems to generate, besides the written ones.
  question_column: null         # The question's column; null tries the usual names.
  answer_column: null           # The answer's column; null tries the usual names.
  messages_column: null         # A log's chat column, such as `request.messages`; null tries the usual names.
  outcome_column: null          # Column saying whether a log passed, such as `info.solved`; null tries the usual names.
  group_column: null            # Column whose equal values keep rows in one split; null takes `group`, or else a log's task or session id.
  encoding: null                # Encoding of text files, such as `cp1252`; null reads Unicode.
  decimal_comma: null           # Whether `2,5` in a table's answers means 2.5; null goes by the delimiter and other answers.
  choice_answer: auto           # How to read a numeric multiple-choice answer; `auto` goes by the file.
  prefer_outcomes: false        # Read a row with an outcome and an answer as a log, not as a problem.
  validation_share: 0.25        # Fraction of problems held out for calibration and promotion, besides the data's own validation split.
  test_share: 0.05              # Fraction held out for test, besides the data's own test split.
  split_revision: 1             # Questions keep their splits when shares change. Raise this to split all data afresh.
  near_duplicate: 0.8           # Word-set overlap with a held-out problem that drops a training problem.
  limit:
    train: 110                  # Limit on training problems, and on those with imported labels; null keeps all.
    validation: 40              # Most validation problems; null keeps all.
    test: 32                    # Most test problems; null keeps all.
    extra: null                 # Most problems per set in `data/held_out`; null keeps all.
    steps_per_source: null      # Most imported training steps per `source`. For imported labels, it replaces the `train` limit.

# The model that writes solutions, and how it is sampled.
policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct  # Hub name or folder.
  revision: main                # Hub branch, tag or commit, or any name for a folder's or server's weights. A new one is sampled anew.
  prompt: few_shot              # `few_shot` is three examples as plain text, `chat` the model's template, `chat_api` a chat-only server.
  steps: line                   # What a step is. A `turn` is one message of the assistant.
  step_pattern: "(?m)^[^\\w\\n]*Step \\d+"  # With `pattern`: a regular expression that begins each step.
  thinking: scored              # Whether thinking is `scored` as ordinary steps, or `hidden` from the reward model.
  temperature: 0.7              # Sampling temperature.
  top_p: 1.0                    # Nucleus sampling; 1 turns it off.
  max_tokens: 96                # Token limit per rollout.
  seed: 0                       # Mixed into every rollout's seed.

# Each problem's initial solutions: sampled, or logged in your data.
generate:
  samples:
    train: 2                    # Solutions sampled per training problem. With 0, training uses only imported labels.
    validation: 6               # Per validation problem. With 0, evaluation uses held-out step labels.
    test: 0                     # Per test problem. With 0, test is not reranked, and stays unseen while you tune.
    extra: 8                    # Per problem in `data/held_out`. With 0, those sets stay unseen.
  logged:
    train: false                # Use training problems' logged solutions instead of sampling.
    validation: false           # The same for validation.
    test: false                 # The same for test.
    extra: false                # The same for `data/held_out`.

# How steps are labelled.
annotate:
  method: omegaprm              # omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path.
  budget: 4                     # Most new rollouts per problem; a single sampled step counts as one.
  rollouts_per_probe: 4         # Rollouts that estimate one prefix's value.
  filter: auto                  # `mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts.
  spans: null                   # Split solutions into equal-length spans, this many per average solution; null keeps the policy's steps.
  cut_rollouts: unknown         # Whether a rollout that hits the token limit is ignored (`unknown`) or `wrong`.
  omegaprm:
    max_searches: 100           # Most binary searches per problem.
  mutation:
    mutants_per_line: 3         # Most mutants per line of a reference solution.
    right_solutions: 2          # With another method: also mutate this many correct solutions per problem, sampled ones first.

# The reward model and its training.
train:
  mode: frozen                  # `fine_tune` trains the backbone with DeepSpeed; `frozen`, for CPUs, fits a linear head on its cached features.
  backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct  # Hub name or folder to start from, or for a warm start a version, like models:/prm@champion.
  revision: main                # Its Hub branch, tag or commit.
  view: full                    # Which part of the steps the model sees.
  loss: chain                   # The objective: chain, soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path.
  neutral: positive             # Neutral is `positive` or `negative`: in labels if the loss lacks that class, in scores until calibration.
  stop_at_first_error: false    # Drop the labels after a wrong step. Unnecessary with `chain`.
  min_visits: 1                 # Drop labels that rest on fewer rollouts. A step seen once has only an outcome label.
  source_weights: {}            # Label weights by source, like `{judge: 0.5}`. By default a review weighs 8, others 1.
  max_length: 1024              # Most tokens of a question and its steps. Labels past it or the context are dropped and counted.
  precision: auto               # `auto` is `int8` for a frozen backbone on x86 without AMX; otherwise `bf16` where supported, or `fp32`.
  seed: 0                       # Seeds problem order and dropout, or a frozen backbone's cross-validation folds.
  frozen:
    depths: [1.0]               # Candidate feature layers, as fractions of the model's depth. The deepest sets the cost.
    question: null              # Asked after each sentence, for a head on averaged features; null fits it on each step token.

# How reranking is measured. `auto` values are chosen on validation's tuning part, and saved with the model.
evaluate:
  aggregation: min              # How step scores become a solution's. `auto` chooses `min` or `product`.
  neutral: auto                 # How a three-class model's probability of neutral counts in a step's score.
  threshold: null               # A step scoring below this is an error, and `filtered_vote` drops its solution; null calibrates it.
  tuning_share: 0.1             # Fraction of validation for calibration. The rest is reported, and decides promotion.
  slices: []                    # Data columns, like `[topic, level]`. Metrics and report give results for each value.
  perturbed_problems: 50        # Most problems per held-out set on which ten perturbed solutions try to fool the model.
  bf16: false                   # Score in bf16 on CPUs that support it, as GPUs always do. Faster, but scores shift in the second decimal.

# Test-time search guided by the reward model.
search:
  method: hgs                   # `beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path.
  also: []                      # Further methods, measured on the same problems.
  greedy: false                 # Also measure greedy decoding, and each search's gain over it.
  split: validation             # Search on `validation`, `test` or `extra`: each set in `data/held_out`, and HumanEval.
  problems: 12                  # Most problems per set; null uses all.
  candidates: 4                 # Next steps sampled per node (the bandwidth of `hgs`), or the solutions of `best_of_n`.
  max_steps: 8                  # Greatest depth, in steps.
  iterations: 32                # Most `hgs` moves. Each samples a step, falls back on a neutral one, or backtracks.
  budget: null                  # Tokens per problem, after which no new request is sent; null is unlimited.
  aggregation: auto             # How step scores rank a partial solution; `auto` is the model's own way.
  accept: 0.8                   # In `hgs`: a step that is no error but scores below this is neutral.
  temperature: null             # Overrides `policy.temperature`; null keeps it.

# Registration, and the gate for promotion to `champion`.
registry:
  name: prm                     # Names the registered model and the MLflow experiment.
  approval: automatic           # `automatic`, or `manual`: a passing model stays `challenger` until `prmflow models promote`.
  metric: ranking               # What the gate compares. Without evidence for it, a metric on step labels or outcomes stands in.
  margin: 0.0                   # The lead must significantly exceed this fraction. A negative margin asks only for "no worse".
  min_problems: 12              # Fewest validation problems for a decision, with right and wrong samples, step labels or outcomes.
  copy_data: false              # Upload the data files and the report's examples with each version, for all registry readers to see.
  guards:
    labels: null                # Step-label file for both F1 guards; null uses validation's imported labels, if enough.
    min_f1: null                # Least first-error F1 for promotion; null allows any.
    max_f1_drop: 0.05           # Largest drop from the champion's first-error F1; null allows any.
    max_latency_ms: null        # Longest median time to score a solution, on the promoting machine; null allows any.
    gaming: true                # Refuse a model that a perturbation measurably fools. Turn off if it will never be a reward.
    max_fooled: null            # Largest share of problems where one kind of perturbed solution outranks a right one; null allows any.
    slices: []                  # Data columns. A challenger measurably worse than the champion on any value is refused.

# Where the work runs. No stage goes stale when these change.
runtime:
  engine: embedded              # Whether `embedded` or `vllm` samples the policy when `urls` is empty.
  urls: []                      # Running OpenAI-compatible servers of the policy.
  api_key_variable: null        # Environment variable with the API key for `urls`.
  vllm_command: vllm serve      # Starts vLLM, with your own flags. prmflow adds the model, address and GPU layout.
  startup_seconds: 900          # How long a server may take to become healthy.
  request_seconds: 1200         # How long a server may make no progress. Time in a moving queue does not count.
  retry_seconds: 600.0          # How long a request is retried before the stage fails.
  concurrency: 128              # Problems processed at once.
  embedded_batch: 128           # Rollouts per batch of the embedded engine.
  processes: null               # Local processes that train or score; null is one per GPU, or one on a CPU.
  launcher: null                # Command for multi-node training, ending in `torchrun` and its flags. `$NAME` is expanded.
  stall_seconds: 3600           # Stops a stage after this long without progress; null waits forever.
  stage_retries: 1              # Retries of a failed stage. Bad input gets none.
  grader_timeouts: 0.05         # A stage stops once grading times out on over this fraction of its solutions, and over 10.
  notify: []                    # Prefect notification blocks, as `TYPE/NAME`, told of failures and promotions.

# The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current.
algorithms:
  prepare: 7
  generate: 3
  annotate: 3
  train: 1
  evaluate: 7
  search: 4
