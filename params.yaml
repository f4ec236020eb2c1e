format: 1                       # Format version of this file. docs/parameters.md also has the parameters of other methods.
domain: math                    # How problems are prompted and graded: `math`, `code`, or an import path.

# With `domain: code`: resource limits of a program under test. A program that exceeds one fails.
code: {}

# Where problems come from, and how they are split.
prepare:
  data: data                    # A file or folder of problems, logged solutions and step labels.
  hub: []                       # Hub data sets, each as `NAME[:CONFIG][@REVISION]`.
  builtin: 40                   # Problems to generate, besides the written ones, when there is no data file and no Hub data set.
  question_column: null         # Column that holds the question; null looks for the usual names.
  answer_column: null           # Column that holds the answer; null looks for the usual names.
  messages_column: null         # Column that holds a log's chat, such as `request.messages`; null looks for the usual names.
  outcome_column: null          # Column that says whether a log passed, such as `info.solved`; null looks for the usual names.
  group_column: null            # Column whose equal values keep rows in one split; null takes `group`, or else a log's task or session id.
  encoding: null                # Encoding of text files, such as `cp1252`; null reads Unicode.
  decimal_comma: null           # Whether `2,5` in a table's answers means 2.5; null infers it from the delimiter and the other answers.
  choice_answer: auto           # How to read a numeric answer to a multiple-choice question; `auto` infers it from the file.
  prefer_outcomes: false        # Read a row that has both an outcome and an answer as a log, and not as a problem with a gold answer.
  validation_share: 0.25        # Fraction of problems held out for calibration and promotion, in addition to the data's own validation split.
  test_share: 0.05              # Fraction of problems held out for test, in addition to the data's own test split.
  split_revision: 1             # A question keeps its split when the shares change. Raise this to split all data afresh.
  near_duplicate: 0.8           # Word-set overlap with a held-out problem at which a training problem is dropped.
  limit:
    train: 110                  # Maximum number of training problems, and of problems with imported labels; null keeps all.
    validation: 40              # Maximum number of validation problems; null keeps all.
    test: 32                    # Maximum number of test problems; null keeps all.
    extra: null                 # Maximum number of problems from each set in `data/held_out`; null keeps all.
    steps_per_source: null      # Maximum imported training steps per `source`. If set, the `train` limit does not apply to imported labels.

# The model that writes solutions, and how it is sampled.
policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct  # Hub name or folder of the policy model.
  revision: main                # Hub branch, tag or commit; for a folder or server, any name for its current weights. It keys stored samples.
  prompt: few_shot              # `few_shot` is three examples as plain text, `chat` the model's template, `chat_api` a chat-only server.
  steps: line                   # How a solution is split into steps. With `turn`, each message of the assistant is one step.
  step_pattern: "(?m)^[^\\w\\n]*Step \\d+"  # With `pattern`: a step begins wherever this regular expression matches.
  thinking: scored              # Whether the policy's thinking is scored as ordinary steps, or hidden from the reward model.
  temperature: 0.7              # Sampling temperature.
  top_p: 1.0                    # Nucleus sampling; 1 turns it off.
  max_tokens: 96                # Token limit of one rollout.
  seed: 0                       # Mixed into the seed of every rollout.

# Where each problem's initial solutions come from: sampled, or logged in your data.
generate:
  samples:
    train: 2                    # Solutions sampled per training problem. With 0, training uses only imported labels.
    validation: 6               # Solutions sampled per validation problem. With 0, the model is evaluated on held-out step labels.
    test: 0                     # Solutions sampled per test problem. With 0, test is not reranked, so it stays unseen while you tune.
    extra: 8                    # Solutions sampled per problem in `data/held_out`. With 0, those sets stay unseen.
  logged:
    train: false                # Use the logged solutions of training problems instead of sampling.
    validation: false           # Use the logged solutions of validation problems instead of sampling.
    test: false                 # Use the logged solutions of test problems instead of sampling.
    extra: false                # Use the logged solutions of the problems in `data/held_out` instead of sampling.

# How steps are labelled.
annotate:
  method: omegaprm              # omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path.
  budget: 4                     # Maximum number of new rollouts per problem; a single sampled step counts as one.
  rollouts_per_probe: 4         # Rollouts that estimate the value of one prefix.
  filter: auto                  # `mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts.
  spans: null                   # Split solutions into equal-length spans, this many for an average solution; null keeps the policy's steps.
  cut_rollouts: unknown         # Whether a rollout truncated by the token limit is ignored (`unknown`) or counts as `wrong`.
  omegaprm:
    max_searches: 100           # Maximum number of binary searches per problem.
  mutation:
    mutants_per_line: 3         # Maximum number of mutants of one line of a reference solution.
    right_solutions: 2          # With another method, on math: also mutate this many correct solutions per problem, sampled ones first.

# The reward model and its training.
train:
  mode: frozen                  # Fine-tune the backbone with DeepSpeed, or freeze it and fit a linear head on cached features (for CPUs).
  backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct  # Hub name or folder of the model to start from, or for a warm start a version, as in models:/prm@champion.
  revision: main                # Hub branch, tag or commit of the backbone.
  view: full                    # Which part of the steps the model sees.
  loss: chain                   # The objective: chain, soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path.
  neutral: positive             # Which class neutral joins: in labels if the loss has no neutral class, and in scores until calibration.
  stop_at_first_error: false    # Drop the labels of steps that follow a wrong step. `chain` has no need of it.
  min_visits: 1                 # Drop labels that rest on fewer rollouts than this. A step seen once has only an outcome label.
  source_weights: {}            # Weights of labels by their source, as in `{judge: 0.5}`. A review weighs 8 and others 1 unless named here.
  max_length: 1024              # Maximum tokens of a question and its steps. Labels past it, or past the context, are dropped and counted.
  precision: auto               # `auto` is int8 for a frozen backbone on x86 without AMX; otherwise bf16 if the hardware has it, or fp32.
  seed: 0                       # Seeds the order of problems and dropout, or a frozen backbone's cross-validation folds.
  frozen:
    depths: [1.0]               # Candidate layers for the features, as fractions of the model's depth. The deepest sets the cost.
    question: null              # Asked after each sentence, for a head on averaged features; null fits the head on each token of the steps.

# How reranking is measured. `auto` values are chosen on validation's tuning part, and saved with the model.
evaluate:
  aggregation: min              # How step scores become a solution's score. `auto` chooses between `min` and `product`.
  neutral: auto                 # Whether a three-class model's probability of neutral counts as positive or negative in a step's score.
  threshold: null               # A step that scores below this is an error, and `filtered_vote` drops its solution; null calibrates it.
  tuning_share: 0.1             # Fraction of validation used for calibration. The rest is reported, and decides promotion.
  slices: []                    # Columns of the data, such as `[topic, level]`. The metrics and the report give the results for each value.
  perturbed_problems: 50        # Maximum problems per held-out set on which to try to fool the model, with ten perturbed solutions each.
  bf16: false                   # Score in bf16 on CPUs that support it, as GPUs always do. Faster, but scores shift in the second decimal.

# Test-time search guided by the reward model.
search:
  method: none                  # `beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path.
  split: validation             # The split to search on; `extra` is each set in `data/held_out`, and HumanEval.
  problems: 8                   # Maximum number of problems to search per set; null uses all.
  max_steps: 5                  # Maximum search depth, in steps.
  aggregation: min              # How step scores are combined to rank a partial solution; `auto` is the model's own way.

# Model registration, and the gate for promotion to `champion`.
registry:
  name: prm                     # Name of the registered model and of the MLflow experiment.
  approval: automatic           # With `manual`, a model that passes stays `challenger` until `prmflow models promote`.
  metric: ranking               # The metric that the gate compares. Where it lacks evidence, one on step labels or on outcomes takes its place.
  margin: 0.0                   # The lead must significantly exceed this fraction. A negative margin asks only for "no worse".
  min_problems: 12              # Minimum number of validation problems for a decision, with right and wrong samples, step labels or outcomes.
  copy_data: false              # Also uploads the data files, and the report's examples, with each version. All who read the registry see them.
  guards:
    labels: null                # Step-label file for the two F1 guards; null uses validation's imported labels, if there are enough.
    min_f1: null                # Minimum first-error F1 for promotion; null is no limit.
    max_f1_drop: 0.05           # Maximum drop in first-error F1 from the current champion's; null is no limit.
    max_latency_ms: null        # Maximum median time to score one solution, measured on the machine that promotes; null is no limit.
    gaming: true                # Refuse a model that a perturbation measurably fools. Turn it off for one that will never be a reward.
    max_fooled: null            # Maximum share of problems on which one kind of perturbed solution outranks a right one; null is no limit.
    slices: []                  # Columns of the data. A challenger that is measurably worse than the champion on any value is refused.

# Where the work runs. No stage goes stale when these change.
runtime:
  engine: embedded              # The inference engine that samples the policy when `urls` is empty.
  urls: []                      # URLs of running OpenAI-compatible servers that serve the policy.
  api_key_variable: null        # Name of the environment variable that holds the API key for `urls`.
  vllm_command: vllm serve      # Command that starts vLLM, with any flags of your own. prmflow adds the model, address and GPU layout.
  startup_seconds: 900          # How long a server may take to become healthy.
  request_seconds: 1200         # How long a server may make no progress. Waiting in a queue that moves does not count.
  retry_seconds: 600.0          # How long a request is retried before the stage fails.
  concurrency: 128              # Number of problems processed concurrently.
  embedded_batch: 128           # Number of rollouts that the embedded engine decodes in one batch.
  processes: null               # Processes that train or score on this machine; null is one per GPU, or one on a CPU.
  launcher: null                # Command for multi-node training, ending in `torchrun` and its flags. `$NAME` is expanded.
  stall_seconds: 3600           # A stage that makes no progress for this long is stopped; null waits forever.
  stage_retries: 1              # Number of retries of a failed stage. Bad input is never retried.
  grader_timeouts: 0.05         # A stage stops when the grader has timed out on more than this fraction of its solutions, and on over 10.
  notify: []                    # Prefect notification blocks, each as `TYPE/NAME`, to notify of failures and promotions.

# The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current.
algorithms:
  prepare: 7
  generate: 3
  annotate: 3
  train: 1
  evaluate: 7
  search: 3
