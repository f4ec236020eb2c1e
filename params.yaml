format: 1                       # Format version of this file.
domain: math                    # How problems are prompted and graded: `math`, `code`, or an import path.

# With `domain: code`: what a program may use while its tests run. One that needs more fails.
code:
  seconds: 10.0                 # Processor time.
  memory_mb: 1024               # Memory, in MiB.
  output_mb: 8                  # What it may print, and what it may keep in its folder, in MiB each.
  packages: []                  # Folders of packages that it may import, besides the standard library.

# Where problems come from, and how they are split.
prepare:
  data: data                    # A file or folder of problems, logged solutions and step labels.
  hub: []                       # Hub data sets, each as `NAME[:CONFIG][@REVISION]`.
  builtin: 1000                 # Problems to generate when there is no file and no Hub data set.
  builtin_with_labels: false    # Also generate them when the data holds only step labels, with no answers.
  question_column: null         # Column that holds the question; null looks for the usual names.
  answer_column: null           # Column that holds the answer; null looks for the usual names.
  encoding: null                # Of text files, such as `cp1251`; null tells UTF-8, UTF-16 and Windows-1252 apart.
  decimal_comma: null           # Whether `2,5` in a table's answers is 2.5; null goes by the delimiter and the other answers.
  choice_answer: auto           # What a number means as the answer to a multiple choice; `auto` takes what fits the file.
  validation_share: 0.25        # Share of problems held out for tuning and promotion.
  test_share: 0.15              # Share held out for test, besides the data's own test split.
  near_duplicate: 0.8           # Word-set overlap with a held-out problem at which a training problem is dropped.
  limit:
    train: 40                   # Most training problems, and most with imported labels; null keeps all.
    validation: 32              # Most validation problems; null keeps all.
    test: 32                    # Most test problems; null keeps all.
    extra: null                 # Most problems of each set in `data/held_out`; null keeps all.
    steps_per_source: null      # Most imported steps to train on from each `source`, in place of `train` for those; null has no such limit.

# The model that writes solutions, and how it is sampled.
policy:
  model: HuggingFaceTB/SmolLM2-360M-Instruct  # Hub name or folder.
  revision: main                # Hub branch, tag or commit; for a folder or a server, any name for its present weights. Samples are kept by it.
  prompt: few_shot              # Three worked examples as plain text, the model's chat template, or a server that can only chat.
  instruction: null             # Follows the question in a chat prompt; null is the domain's own.
  steps: line                   # What counts as one step.
  step_pattern: "(?m)^[^\\w\\n]*Step \\d+"  # With `pattern`: a step begins wherever this regular expression matches.
  thinking: scored              # Whether `<think>` text is steps like any other, or is kept from the reward model.
  temperature: 0.7              # Sampling temperature.
  top_p: 1.0                    # Nucleus sampling; 1 turns it off.
  max_tokens: 96                # Token limit of one rollout.
  seed: 0                       # Mixed into the seed of every rollout.
  thought_prompt: Each Thought says in words what to find next.  # With `thought_expression`: the instruction under which thoughts are sampled.
  expression_prompt: Each Math line carries out the Thought before it.  # With `thought_expression`: the instruction under which expressions are sampled.
  expression_temperature: 0.7   # With `thought_expression`: the temperature of expressions. Thoughts have `temperature`.

# Where each problem's first solutions come from.
generate:
  samples:
    train: 4                    # Solutions per training problem. With 0, training has the imported labels alone.
    validation: 5               # Solutions per validation problem. With 0, the model is judged on held-out step labels.
    test: 0                     # Solutions per test problem. With 0, test is not reranked, which keeps it unseen while you tune.
    extra: 8                    # Solutions per problem in `data/held_out`; 0 leaves them unseen too.
  logged:
    train: false                # Take the training problems' logged solutions in place of samples.
    validation: false           # The same for validation.
    test: false                 # The same for test.
    extra: false                # The same for `data/held_out`.

# How steps are labelled.
annotate:
  method: omegaprm              # omegaprm, adaptive, every_step, mcts, outcome, teacher, judge, consensus, mutation, or an import path.
  budget: 8                     # Most new rollouts per problem; a single sampled step counts as one.
  rollouts_per_probe: 4         # Rollouts that estimate the value of one prefix.
  filter: auto                  # `mixed` labels only problems with right and wrong samples; `auto` is that for omegaprm, adaptive and mcts.
  spans: null                   # Cut solutions into equal spans, this many to a mean solution, in place of the policy's steps.
  cut_rollouts: unknown         # How a rollout cut by the token limit counts.
  options: {}                   # Free settings for an annotator of your own.
  omegaprm:
    max_searches: 100           # Most binary searches per problem.
    alpha: 0.5                  # Lower prefers wrong rollouts from states that are mostly right.
    beta: 0.9                   # Lower prefers short rollouts.
    length_scale: 500           # Tokens over which Q falls by a factor of `beta` (the paper's L).
    c_puct: 0.125               # Weight of exploration.
  adaptive:
    confidence: 0.75            # A search stops when one step is the first error with this chance.
    max_rollouts: 48            # Most rollouts for one solution.
  mcts:
    iterations: 500             # Most walks from the root per problem.
    candidates: 6               # Next steps sampled per expansion.
    max_depth: 8                # Steps below which the tree is not expanded.
    exploration: 1.0            # Weight of exploration in UCT.
  mutation:
    mutants_per_line: 3         # Most mutants of one line of a reference.
    right_solutions: 1          # With another method, on math: right solutions of each problem that are mutated too. Samples come first.
    seconds: 1.0                # For code: processor time after which a mutant has failed, or three times its reference's if that is more.
  teacher:
    model: null                 # Hub name or folder of a reward model.
    revision: main              # Hub branch, tag or commit. For a folder, any name for its present content.
    layout: null                # How a model that prmflow did not train reads steps; null goes by its architecture.
    step_tag: null              # What ends a step in that layout; null is the layout's own.
    threshold: 0.2              # A step is wrong when the teacher gives that a higher chance than this.
    labels: step                # Label each step up to the first wrong one, or only the whole solution.
  judge:
    model: null                 # Name of the chat model at `runtime.judge_url`.
    revision: main              # Change it when that name comes to mean another model, so that stored verdicts are not reused.
    max_tokens: 1024            # Token limit of one verdict.
  select:
    model: null                 # Hub name or folder of a reward model.
    revision: main              # Hub branch, tag or commit. For a folder, any name for its present content.
    layout: null                # How a model that prmflow did not train reads steps; null goes by its architecture.
    step_tag: null              # What ends a step in that layout; null is the layout's own.
    method: all                 # Which solutions are labelled. `active` needs a selector in `model`.
    solutions: 4                # Solutions chosen per problem.
    wrong_share: 0.8            # With `active`: the share that goes to the wrong solutions with the highest scores.

# The reward model and its training.
train:
  mode: frozen                  # Fine-tune the backbone with DeepSpeed, or fit a linear head on its stored features, which suits a CPU.
  backbone: HuggingFaceTB/SmolLM2-1.7B-Instruct  # Hub name or folder of the language model to start from.
  revision: main                # Hub branch, tag or commit of the backbone.
  view: full                    # What the model sees of the steps.
  loss: hard                    # The objective: soft, hard, visit_weighted, pairwise, three_class, outcome, or an import path.
  neutral: positive             # How neutral counts: as a label under a loss with no class for it, and in a score until that is tuned.
  pair_gap: 0.0                 # With `pairwise`: two sibling steps are a pair when their values differ by more than this.
  pair_target: hard             # With `pairwise`: the better step is preferred outright, or with chance (1 + p - q) / 2.
  stop_at_first_error: true     # Leave out the labels below a wrong step.
  min_visits: 1                 # Leave out steps seen by fewer rollouts. A step seen once has only an outcome label.
  epochs: 2                     # Passes over the labels.
  batch_size: 2                 # Problems per optimizer step, over all processes.
  learning_rate: 0.00005        # Peak rate of the backbone.
  head_learning_rate: 0.001     # Peak rate of the new head.
  warmup: 0.1                   # Share of steps over which the rate rises; it then falls linearly.
  weight_decay: 0.0             # AdamW's weight decay.
  max_grad_norm: 1.0            # Gradient clipping; 0 turns it off.
  lora_rank: null               # Train LoRA adapters of this rank, which are merged on export; null trains all weights.
  lora_alpha: 32                # LoRA's update is scaled by this over the rank.
  tune_epochs: 0                # Passes over the problems' worked solutions, as a language model, before the labels.
  tune_learning_rate: 0.00002   # Peak rate of those passes.
  freeze_embeddings: true       # Leave the token embeddings as they are.
  max_length: 1024              # Most tokens of a question and its steps. Labels past it are dropped and counted.
  micro_batch_tokens: 1024      # Tokens per forward pass; gradients accumulate until the batch is done.
  gradient_checkpointing: false  # Recompute activations to save memory.
  zero_stage: 0                 # DeepSpeed's ZeRO stage; `auto` is the fastest that fits the GPUs.
  precision: auto               # `auto` is int8 for a frozen backbone on x86 without AMX; otherwise bf16 if the hardware has it, or fp32.
  seed: 0                       # Seeds the order of problems, and any dropout; or the folds of a frozen backbone's head.
  frozen:
    depths: [1.0]               # The layers to choose among, as shares of all. The deepest sets what a pass costs.
    question: null              # Asked after each step, on a branch that later steps do not see; null reads only the steps, which is faster.

# How reranking is measured. `auto` is picked on the tuning part of validation, and saved with the model.
evaluate:
  aggregation: min              # How step scores become a solution's score.
  neutral: auto                 # How a three-class model's chance of neutral counts in a step's score.
  threshold: null               # A step that scores under this is an error, and `filtered_vote` drops its solution; null picks it.
  tuning_share: 0.1             # Share of validation used for tuning. The rest is reported, and decides promotion.
  bf16: false                   # Score in bf16 on a CPU that has it, as a GPU always does. It is faster; scores shift in the second decimal.

# Live search under the reward model.
search:
  method: none                  # `beam`, `dvts`, `mcts`, `hgs`, `best_of_n`, `none`, or an import path.
  also: []                      # Further methods, measured beside `method` on the same problems.
  greedy: false                 # Measure greedy decoding too, and each search's gain over it.
  split: validation             # The split to search on; `extra` is each set in `data/held_out`, and HumanEval.
  problems: 8                   # Most problems of a set to search on; null takes all.
  beams: 2                      # Partial solutions that `beam` keeps at each depth, or the trees of `dvts`.
  candidates: 4                 # Next steps sampled per node (the bandwidth of `hgs`), or the solutions of `best_of_n`.
  max_steps: 5                  # Depth limit.
  iterations: 32                # Most moves of `hgs`: sampling a step, taking a neutral one, or backing up.
  walks: 4                      # Walks of `mcts` from the root to an end.
  budget: null                  # Generated tokens per problem after which no new request is sent; null is no limit.
  aggregation: min              # How step scores rank a partial solution.
  exploration: 0.5              # Weight of exploration in `mcts`.
  accept: 0.5                   # In `hgs`, a step that is no error and scores under this is neutral.
  temperature: null             # In place of `policy.temperature`; null keeps that.
  expression_temperature: null  # In place of `policy.expression_temperature`; null keeps that.
  options: {}                   # Free settings for a search of your own.

# Registration, and the gate to `champion`.
registry:
  name: prm                     # Name of the registered model and of the MLflow experiment.
  approval: automatic           # With `manual`, a model that passes stays `challenger` until `prmflow models promote`.
  metric: ranking               # What the gate compares. `f1` and `step_auc` are of step labels, and with no samples it is `f1`.
  margin: 0.0                   # The lead must measurably exceed this fraction. A negative one asks for "no worse".
  min_problems: 12              # Fewest validation problems that the gate decides on: with right and wrong samples, or with step labels.
  guards:
    labels: null                # File of step labels for the two F1 guards; null takes the imported labels in validation, if there are enough.
    min_f1: null                # Lowest first-error F1 of a champion; null is no limit.
    max_f1_drop: 0.05           # Most that first-error F1 may lie under the champion's; null is no limit.
    max_latency_ms: null        # Longest median time to score one solution, on the machine that promotes; null is no limit.

# Where the work runs. No stage goes stale when these change.
runtime:
  engine: embedded              # What samples the policy when `urls` is empty.
  urls: []                      # Running servers that offer the policy.
  api_key_variable: null        # Name of the environment variable that holds those servers' key.
  judge_url: null               # The server that offers the judge at `/v1/chat/completions`.
  judge_key_variable: null      # Name of the environment variable that holds that server's key.
  vllm_command: vllm serve      # Starts the server, with any flags of your own. prmflow adds the model, its address, and the plan's flags.
  startup_seconds: 900          # How long a server may take to become healthy.
  request_seconds: 1200         # How long a server may show no progress. A request that waits in a moving queue has not failed.
  retry_seconds: 600.0          # How long a request is retried before the stage fails.
  concurrency: 128              # Problems in progress at once.
  embedded_batch: 128           # Rollouts that the embedded engine decodes at once.
  processes: null               # Processes that train or score on this machine; null is one per GPU, or one on a CPU.
  offload: auto                 # What ZeRO-3 keeps in the machine's memory and not on the GPUs; `auto` is as little as fits.
  launcher: null                # Starts training on several nodes: a command that ends in `torchrun` and its flags. `$NAME` is expanded.
  checkpoint_seconds: 600.0     # Time between the checkpoints that an interrupted training resumes from.
  stall_seconds: 3600           # A stage that gets no work done for this long is stopped; null waits for ever.
  stage_retries: 1              # Further tries of a stage that failed, unless for bad input.
  grader_timeouts: 0.05         # A stage stops when the grader has timed out on over this share of its solutions, and on over 10.
  notify: []                    # Prefect notification blocks, each as `TYPE/NAME`, that are told of failures and promotions.
  sandbox: bubblewrap           # What confines generated code. `limits_only` leaves your files and the network in its reach.

# The version of each stage's code, since DVC cannot see an upgrade. `prmflow run` keeps these current.
algorithms:
  prepare: 4
  generate: 2
  annotate: 2
  train: 1
  evaluate: 3
  search: 2
