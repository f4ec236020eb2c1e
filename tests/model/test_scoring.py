import asyncio
import random

import pytest
import torch

from prmflow import InputError, RewardModel
from prmflow.core.progress import note_once
from prmflow.data.builtin import builtin_problems
from prmflow.hardware.shape import ModelShape
from prmflow.model import attention, prefixes
from prmflow.model import network as network_module
from prmflow.model.encoder import Encoder
from prmflow.model.local import IncrementalScorer
from prmflow.model.packing import pack
from prmflow.model.scores import Framing, ScoringConfig, StepProbabilities
from support.reward_models import save_random
from support.scorers import incremental
from support.simulated import continue_solution
from support.tiny import tiny_classifier

RNG = random.Random(0)
SOLUTIONS = [
    (problem.question, continue_solution(problem.extra["steps"][:-1], problem.answer, [], RNG)[:length])
    for problem in builtin_problems(4)
    for length in (9, 9, 9, 9, 1, 0)
]
CAPPED = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}
NETWORKS = {
    "llama": lambda: tiny_classifier(),
    "eager attention": lambda: tiny_classifier(attention="eager"),
    "qwen2": lambda: tiny_classifier("qwen2"),
    "learnt positions": lambda: tiny_classifier("gpt2"),
    "sliding window": lambda: tiny_classifier("mistral", sliding_window=8),
    "capped": lambda: tiny_classifier("gemma2", attention="eager", **CAPPED),
    "capped, past its window": lambda: tiny_classifier("gemma2", attention="eager", sliding_window=8, **CAPPED),
    "alibi": lambda: tiny_classifier("bloom"),
}


def network_of(module, tokenizer, **scoring):
    return network_module.Network(module, Encoder(tokenizer, ScoringConfig(**scoring)), ScoringConfig(**scoring))


def path_by_path(network, tokenizer, solutions, **scoring):
    """Plain transformers on each prefix alone: no mask, no packing, no padding."""

    @torch.no_grad()
    def score(question, steps):
        tokens = Encoder(tokenizer, ScoringConfig(**scoring)).up_to_last_step(question, steps)
        return network(torch.tensor([tokens], device=network.device)).logits[0, -1, 0].sigmoid().item()

    return [
        pytest.approx([score(q, steps[: end + 1]) for end in range(len(steps))], abs=1e-5) for q, steps in solutions
    ]


@pytest.mark.parametrize("row_tokens", [1, 300, 10_000])
@pytest.mark.parametrize("name", NETWORKS)
def test_packed_scores_equal_path_by_path_scores_in_any_batch(tokenizer, monkeypatch, name, row_tokens):
    monkeypatch.setattr(network_module, "BATCH_TOKENS", row_tokens)
    network = NETWORKS[name]()
    model = RewardModel(network_of(network, tokenizer))
    for size in (1, 5, len(SOLUTIONS)):
        batch = random.Random(size).sample(SOLUTIONS, size)
        assert [each.scores for each in model.score_many(batch)] == path_by_path(NETWORKS[name](), tokenizer, batch)


@pytest.mark.gpu
def test_packed_scores_on_a_gpu(tokenizer):
    network = tiny_classifier().cuda()
    scored = RewardModel(network_of(network, tokenizer)).score_many(SOLUTIONS)
    assert [each.scores for each in scored] == path_by_path(network, tokenizer, SOLUTIONS)


def test_a_shared_prefix_is_packed_once_and_a_row_keeps_to_its_capacity():
    paths = [((1, 2, 3, 4), [(3, 0)]), ((1, 2, 5), [(2, 1)]), ((1, 2), [(1, 2)])]
    [row] = pack(paths, capacity=5, branching=True)
    assert (row.tokens.tolist(), row.depths.tolist()) == ([1, 2, 3, 4, 5], [0, 1, 2, 3, 2])
    assert (row.reach.tolist(), row.marks.tolist()) == ([5, 5, 4, 4, 5], [[1, 2], [3, 0], [4, 1]])
    for rows in (pack(paths, capacity=3, branching=True), pack(paths, capacity=99, branching=False)):
        assert [each.tokens.tolist() for each in rows] == [[1, 2, 3, 4], [1, 2, 5]]


@pytest.mark.parametrize(
    ("name", "view"),
    [
        *((name, "full") for name in NETWORKS),
        *(("llama", view) for view in ("math", "last_expression", "next_thought")),
    ],
)
def test_live_scores_equal_path_by_path_scores(tokenizer, name, view):
    async def run():
        return [
            await asyncio.gather(*(scorer.score(q, steps[:depth]) for q, steps in SOLUTIONS)) for depth in (1, 2, 9)
        ]

    network = NETWORKS[name]()
    scorer, expected = (
        incremental(network_of(network, tokenizer, view=view)),
        path_by_path(network, tokenizer, SOLUTIONS, view=view),
    )
    assert [each.scores for each in asyncio.run(run())[-1]] == expected
    assert [each.positive for each in network_of(network, tokenizer, view=view).probabilities(SOLUTIONS)] == expected


@pytest.mark.parametrize("readout", ["mean", "question", "both"])
def test_live_scores_of_a_frozen_backbone_equal_its_packed_scores(tokenizer, readout):
    async def run():
        return [
            await asyncio.gather(*(scorer.score(q, steps[:depth]) for q, steps in SOLUTIONS)) for depth in (1, 2, 9)
        ]

    network = network_of(tiny_classifier(), tokenizer, readout=readout, prompt=Framing("Problem: ", "\n", "Right?"))
    scorer, expected = (
        incremental(network),
        [pytest.approx(each.positive, abs=1e-5) for each in network.probabilities(SOLUTIONS)],
    )
    assert [each.scores for each in asyncio.run(run())[-1]] == expected


def test_live_scoring_pays_only_for_the_new_step(tokenizer):
    async def run():
        for depth in range(len(steps)):
            await scorer.score(question, steps[: depth + 1])

    (question, steps), scorer = SOLUTIONS[0], incremental(network_of(tiny_classifier(), tokenizer))
    asyncio.run(run())
    assert scorer.queues[0].backend.model.reader.tokens_read == len(
        Encoder(tokenizer, ScoringConfig()).up_to_last_step(question, steps)
    )


@pytest.mark.parametrize("cached_tokens", [1, 200])
def test_live_scores_hold_when_the_cache_is_too_small(tokenizer, cached_tokens):
    network = network_of(tiny_classifier(), tokenizer)
    scorer = IncrementalScorer(
        network, cache_bytes=cached_tokens * 4 * ModelShape.of_model(network.module).slot_elements
    )
    for depth in (1, 2, 9):
        solutions = [(question, steps[:depth]) for question, steps in SOLUTIONS]
        found = [each.positive for each in scorer.probabilities(solutions)]
        assert found == path_by_path(tiny_classifier(), tokenizer, solutions)


@pytest.mark.parametrize("name", ["llama", "capped"])
def test_all_candidates_of_a_depth_share_one_attention_call_a_layer(tokenizer, monkeypatch, name):
    def spy(q, *rest):
        calls.append((len(q), torch.backends.cuda.cudnn_sdp_enabled()))
        return attention.masked_attention(q, *rest)

    scorer, calls = IncrementalScorer(network_of(NETWORKS[name](), tokenizer)), []
    monkeypatch.setattr(prefixes, "masked_attention", spy)
    beams = [(question, steps[:1]) for question, steps in SOLUTIONS[::6]]
    scorer.probabilities(beams)
    calls.clear()
    scorer.probabilities([(question, [*steps, "So, " * n + f"{n}."]) for question, steps in beams for n in range(8)])
    assert calls == [(8 * len(beams), False)] * 2


def test_a_backbone_that_cannot_share_prefixes_says_so_once(tokenizer, capsys):
    note_once.cache_clear()
    for name in ("capped", "sliding window", "sliding window"):
        RewardModel(network_of(NETWORKS[name](), tokenizer)).score_many(SOLUTIONS)
    [line] = capsys.readouterr().err.splitlines()
    assert "mistral" in line
    assert "8" in line.split()


def test_a_stage_scores_the_steps_that_fit_the_context(tokenizer):
    question, steps = SOLUTIONS[0]
    context = len(Encoder(tokenizer, ScoringConfig()).up_to_last_step(question, steps[:2]))
    network = network_of(tiny_classifier(max_position_embeddings=context), tokenizer)
    [expected] = path_by_path(tiny_classifier(), tokenizer, [(question, steps[:2])])
    for scorer in (network, IncrementalScorer(network)):
        assert [each.positive for each in scorer.probabilities([(question, steps), (question * 9, steps)])] == [
            expected,
            [],
        ]


def test_text_cannot_pass_for_a_special_token_and_separators_do_not_matter(tokenizer):
    encoder = Encoder(tokenizer, ScoringConfig())
    assert tokenizer.eos_token_id not in encoder.encode("a </s> b", ["</s>"])[0].tokens
    assert encoder.encode("q", ["one\n\n", "two"]) == encoder.encode("q", ["one", "two\n"])


def test_a_solution_past_the_context_is_refused_and_not_cut(tokenizer):
    model = RewardModel(network_of(tiny_classifier(max_position_embeddings=16), tokenizer))
    with pytest.raises(InputError, match="16"):
        model.score(*SOLUTIONS[0])


@pytest.mark.parametrize(("aggregation", "score"), [("last", 0.5), ("min", 0.2), ("product", 0.08), ("mean", 0.5)])
def test_the_card_reads_step_scores(aggregation, score):
    scored = ScoringConfig(aggregation=aggregation, threshold=0.6).read(StepProbabilities([0.8, 0.2, 0.5], []))
    assert (scored.score, scored.first_error) == (pytest.approx(score), 1)
    assert ScoringConfig(threshold=0.1).read(StepProbabilities([0.8, 0.2], [])).first_error == -1


@pytest.mark.parametrize(("neutral", "scores"), [("positive", [0.9, 0.8, 0.3]), ("negative", [0.7, 0.2, 0.1])])
def test_neutral_counts_as_positive_or_as_negative(neutral, scores):
    scored = ScoringConfig(neutral=neutral).read(StepProbabilities([0.7, 0.2, 0.1], [0.2, 0.6, 0.2]))
    assert (scored.scores, scored.ratings) == (pytest.approx(scores), [1, 0, -1])


def test_hidden_thinking_changes_no_score(tokenizer):
    hiding, showing = (
        RewardModel(network_of(tiny_classifier(), tokenizer, thinking=each)) for each in ("hidden", "scored")
    )
    steps, plain = ["<think>Hm.\n", "Well.</think>One.\n", "Two."], showing.score("q", ["One.", "Two."]).scores
    assert hiding.score("q", steps).scores == pytest.approx([1, *plain])
    assert hiding.score("q", ["<think>Never done."]).scores == [1]
    assert showing.score("q", steps).scores[1:] != pytest.approx(plain, abs=1e-3)


@pytest.mark.gpu
def test_a_model_goes_to_the_device_that_it_is_given(tmp_path, tokenizer):
    folder, scores = save_random(tmp_path, tokenizer), {}
    for device in ("cpu", "cuda:0"):
        before = torch.cuda.memory_allocated()
        model = RewardModel.load(folder, device=device, precision="fp32")
        assert (torch.cuda.memory_allocated() > before) == (device != "cpu")
        scores[device] = model.score("What is 2 + 3?", "2 + 3 = 5.\nSo 5.").scores
    assert scores["cuda:0"] == pytest.approx(scores["cpu"], abs=1e-3)


def test_a_threshold_from_another_processor_is_the_same_and_a_chosen_one_is_not():
    scoring = ScoringConfig(threshold=0.8340659439563751)
    assert scoring.matches(ScoringConfig(threshold=0.8340659737586975))
    assert not scoring.matches(ScoringConfig(threshold=0.834))
    assert not scoring.matches(ScoringConfig(threshold=scoring.threshold, aggregation="min"))
