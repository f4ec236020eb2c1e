import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from prmflow.core.completions import Request
from prmflow.core.errors import InputError
from prmflow.hardware import devices
from prmflow.hardware.devices import prepack
from prmflow.model.kv_cache import KVCache
from prmflow.model.prefixes import PrefixReader
from prmflow.sampling.embedded import EmbeddedEngine
from support.tiny import tiny_language_model

PREAMBLE = "Amara has 12 marbles. She gave 3 of them to Ben.\nProblem:"
REQUEST = Request(f"{PREAMBLE} How many?", False, 1, 0, 24, 1.0, 1.0, (), "family")


def complete(model, tokenizer, requests, batch=8):
    async def run():
        return await asyncio.gather(*map(engine.complete, requests))

    engine = EmbeddedEngine(model, tokenizer, tuple(tokenizer.encode(PREAMBLE)), batch)
    return asyncio.run(run()), engine


@pytest.mark.parametrize(
    ("model_type", "device"),
    [("llama", "cpu"), ("qwen2", "cpu"), ("gpt2", "cpu"), pytest.param("llama", "cuda", marks=pytest.mark.gpu)],
)
def test_greedy_text_is_that_of_transformers_generate(tokenizer, model_type, device):
    model = tiny_language_model(model_type).to(device)
    # Prompts that have all, part or none of the preamble, and more of them than there are slots.
    prompts = [f"{PREAMBLE} {'How many now? ' * count}" for count in range(6)] + ["Amara has 99", "Other", PREAMBLE]
    requests = [replace(REQUEST, prompt=text, temperature=0, max_tokens=9 + 5 * i) for i, text in enumerate(prompts)]
    results, _ = complete(model, tokenizer, requests, batch=4)
    for request, [completion] in zip(requests, results, strict=True):
        ids = torch.tensor([tokenizer.encode(request.prompt)], device=device)
        expected = model.generate(ids, max_new_tokens=request.max_tokens, do_sample=False)[0, ids.shape[1] :]
        assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert completion.tokens == len(expected)


def test_a_policy_that_gives_nan_writes_no_sample(tokenizer):
    model = tiny_language_model()
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(InputError, match=r"policy\.model.*NaN"):
        complete(model, tokenizer, [REQUEST])


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tokenizer):
    model = tiny_language_model()
    [together], _ = complete(model, tokenizer, [replace(REQUEST, n=6, seed=100)])
    others = [replace(REQUEST, prompt="Something else", n=3), replace(REQUEST, n=2, seed=104)]
    [_, apart], _ = complete(model, tokenizer, others, batch=3)
    assert apart == together[4:]
    assert len({completion.text for completion in together}) == 6


@pytest.mark.parametrize(("temperature", "top_p"), [(0.3, 1.0), (1.0, 0.05)])
def test_tokens_are_drawn_from_the_models_distribution(tokenizer, temperature, top_p):
    model = tiny_language_model()
    request = replace(REQUEST, n=2000, max_tokens=1, temperature=temperature, top_p=top_p)
    [completions], _ = complete(model, tokenizer, [request], batch=500)
    logits = model(torch.tensor([tokenizer.encode(request.prompt)])).logits[0, -1].detach()
    probabilities, tokens = (logits / temperature).softmax(0).sort(descending=True)
    nucleus = probabilities[probabilities.cumsum(0) - probabilities < top_p]
    expected = Counter()
    for token, chance in zip(tokens.tolist(), (nucleus / nucleus.sum()).tolist(), strict=False):
        expected[tokenizer.decode(token, skip_special_tokens=True)] += chance
    seen = Counter(completion.text for completion in completions)
    assert max(abs(seen[text] / 2000 - expected[text]) for text in seen | expected) < 0.035


def test_memory_follows_the_rollouts_and_not_the_batch_size(tokenizer):
    engines = [complete(tiny_language_model(), tokenizer, [REQUEST], batch=batch)[1] for batch in (4, 512)]
    small, large = (sum(each.nbytes for each in engine.decoder._kv_cache._kv) for engine in engines)
    assert 0 < large == small


def test_shared_prefixes_are_read_once(tokenizer):
    longer = replace(REQUEST, prompt=REQUEST.prompt + " She has 9.\n", n=4)
    _, engine = complete(tiny_language_model(), tokenizer, [replace(REQUEST, n=4), longer], batch=4)
    assert engine.decoder.reader.tokens_read <= len(tokenizer.encode(longer.prompt)) + 4


def test_samples_with_the_same_tokens_go_through_the_model_once(tokenizer):
    model, read = tiny_language_model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    [completions], _ = complete(model, tokenizer, [replace(REQUEST, n=6, temperature=0)])
    assert [each.tokens for each in completions] == [24] * 6
    assert read[-23:] == [1] * 23


@pytest.mark.skipif(torch.cpu.get_capabilities()["architecture"] != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("precision", ["int8", "bf16"])
@torch.inference_mode()
def test_the_fused_cache_gives_the_states_of_reading_each_rollout_whole(precision):
    exact, model = (tiny_language_model(hidden_size=64, initializer_range=0.1) for _ in range(2))
    devices.speed_up(model.bfloat16() if precision == "bf16" else model, precision)
    reader, rng = PrefixReader(model, preamble := tuple(range(100, 130))), random.Random(0)
    cache, texts = KVCache(model, reader.kv(reader.preamble)), []
    for start, rest in [(30, (5, 6, 7)), (11, (9,)), (0, (1, 2)), (30, ())]:
        texts.append((*preamble[:start], *rest))
        [[prompt]] = reader.read([(None, texts[-1])])
        cache.add(start, reader.kv(prompt, start))
    branches = [(row, 3) for row in range(4)]
    for _ in range(40):
        texts = [(*texts[row], token) for row, token in branches]
        expected = torch.stack([exact.model(torch.tensor([text])).last_hidden_state[0, -1] for text in texts])
        # Rounding alone gives 0.06 without VNNI, and one lost key 0.5.
        assert ((cache.advance(branches) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1
        branches = [(rng.randrange(len(texts)), rng.randrange(800)) for _ in range(rng.randint(3, 9))]


def test_a_stop_string_and_the_token_limit_are_told_apart(tokenizer):
    model = tiny_language_model()
    [[free]], _ = complete(model, tokenizer, [REQUEST])
    stop = next(word for word in free.text.split()[3:] if word.isalpha() and word.isascii())
    [[stopped]], _ = complete(model, tokenizer, [replace(REQUEST, stop=(stop,))])
    assert (free.finish, free.tokens) == ("length", 24)
    assert (stopped.finish, stopped.text) == ("stop_string", free.text[: free.text.index(stop) + len(stop)])


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
RECURRENT |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
GEMMA_4 = {"vocab_size_per_layer_input": 800, "hidden_size_per_layer_input": 8}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
FAMILIES = [
    ("gemma2", {}),
    ("gemma3_text", {"sliding_window": 32}),
    ("gemma4_text", GEMMA_4 | {"global_head_dim": 16, "sliding_window": 8}),
    ("gemma4_text", GEMMA_4 | {"global_head_dim": 16}),
    ("gemma4_text", GEMMA_4 | SHARED_KEYS | {"global_head_dim": 8, "final_logit_softcapping": 5.0}),
    ("olmo2", {}),
    ("olmo3", {"sliding_window": 32}),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    ("granite", {"logits_scaling": 1.08}),
    ("phi3", {"max_position_embeddings": 256, "original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}),
    ("qwen3", {}),
    ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    ("qwen3_5_text", RECURRENT),
    ("qwen3_5_moe_text", RECURRENT | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}),
    ("mixtral", {"num_local_experts": 4}),
    ("deepseek_v3", EXPERTS | LATENT),
    ("bloom", {}),
]


def drawn_without_a_cache(model, prompt, seed, limit):
    rng, tokens = random.Random(seed), []
    while len(tokens) < limit and not set(tokens) & set(model.generation_config.eos_token_id):
        with torch.inference_mode():
            cumulative = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].softmax(0).cumsum(0)
        tokens.append(int(torch.searchsorted(cumulative, rng.random() * cumulative[-1])))
    return tokens


@pytest.mark.parametrize(("model_type", "changes"), FAMILIES, ids=[name for name, _ in FAMILIES])
def test_each_family_is_sampled_as_its_own_code_would_be(tokenizer, model_type, changes):
    model, prompt = tiny_language_model(model_type, **changes), tokenizer.encode(REQUEST.prompt)
    # So many end tokens that the samples of a batch end at different times.
    ends = model.generation_config.eos_token_id = [1, *range(760, 800)]
    # One request stays within 32 tokens, where windows and LongRoPE begin to matter, and one does not.
    requests = [replace(REQUEST, n=4, max_tokens=12), replace(REQUEST, n=2, seed=9, max_tokens=4)]
    expected = [
        drawn_without_a_cache(model, prompt, request.seed + index, request.max_tokens)
        for request in requests
        for index in range(request.n)
    ]
    results, _ = complete(model, tokenizer, requests, batch=3)
    assert [(each.text, each.tokens) for own in results for each in own] == [
        (tokenizer.decode([token for token in own if token not in ends], skip_special_tokens=True), len(own))
        for own in expected
    ]


def test_without_bf16_the_work_runs_in_fp32_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": False})
    assert devices.fastest_dtype("sampling") == torch.float32
    [line] = capsys.readouterr().err.splitlines()
    assert all(fact in line for fact in ("BF16", "sampling", "fp32"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_prepacked_weights_give_the_same_logits(dtype, tolerance):
    if dtype == torch.bfloat16 and not devices.has_bf16():
        pytest.skip("needs a processor with BF16")
    model, ids = tiny_language_model("qwen2").to(dtype), torch.arange(20)[None]
    with torch.inference_mode():
        plain = model(ids).logits
        prepack(model)
        assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
        torch.testing.assert_close(model(ids).logits, plain, atol=tolerance, rtol=tolerance / 2)
