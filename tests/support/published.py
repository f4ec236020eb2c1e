"""Tiny random models in the shapes of the published reward models, each with the reading that its card describes."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForTokenClassification, AutoTokenizer, PreTrainedTokenizerFast

from prmflow.data.builtin import builtin_problems
from support.tiny import tiny_config, tiny_language_model, tiny_tokenizer

TAG = "\N{CYRILLIC SMALL LETTER KA}\N{CYRILLIC SMALL LETTER I}"
QUESTION = "How many plums?"
RESPONSE = "Ann has 2 plums.\n  So 2 + 3 = 5 plums.\n\nThen 5 - 1 = 4.\n\nThe answer is 4."
TEMPLATE = "{% for message in messages %}<s>{{ message.role }}\n\n{{ message.content | trim }}</s>{% endfor %}"
SIZES = {"vocab_size": 810, "hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
"""vLLM has no kernel for smaller heads."""


def _saved(network, tokenizer, folder, architecture=None):
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if architecture:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    return AutoTokenizer.from_pretrained(folder)  # For some architectures, transformers brings its own word splitting.


def _chat_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def _sentencepiece_tokenizer():
    """As Mistral's: it adds a BOS and a leading space, and has the tag and the signs as words."""
    texts = [text for problem in builtin_problems(50) for text in (problem.question, *problem.extra["steps"])]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    )
    trainer = trainers.BpeTrainer(vocab_size=800, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([*texts, *[f"{QUESTION} Step 1: {RESPONSE} </ s> {TAG} + -"] * 100], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def _classifier(model_type):
    torch.manual_seed(0)
    return AutoModelForTokenClassification.from_config(tiny_config(model_type, num_labels=2, **SIZES)).eval()


def _logits(network, ids):
    return network(torch.tensor([ids])).logits[0].detach()


def trl(root, tag="\n"):
    tokenizer = _saved(network := _classifier("llama"), _chat_tokenizer(), folder := root / "trl")
    network.score.bias.data += torch.tensor([0.3, -0.3])
    network.save_pretrained(folder)
    ids, places = [tokenizer.bos_token_id, *tokenizer.encode(QUESTION)], []
    for step in filter(None, map(str.strip, RESPONSE.split("\n"))):
        ids += tokenizer.encode(step) + tokenizer.encode(tag)
        places.append(len(ids) - 1)
    return folder, _logits(network, ids)[places].softmax(1)[:, 1]


def math_shepherd(root, **changes):
    network, folder = tiny_language_model(**SIZES | changes), root / "math-shepherd-mistral-7b-prm"
    tokenizer, steps = _saved(network, _sentencepiece_tokenizer(), folder), filter(None, RESPONSE.split("\n"))
    ids = tokenizer.encode(f"{QUESTION} " + "\n".join(f"Step {n}: {s.strip()} {TAG}" for n, s in enumerate(steps, 1)))
    at_tags = torch.tensor(ids) == tokenizer.encode(TAG)[-1]
    return folder, _logits(network, ids)[at_tags][:, tokenizer.encode("+ -")[1:]].softmax(1)[:, 0]


def rlhflow(root):
    network, folder = tiny_language_model(**SIZES), root / "Llama3.1-8B-PRM-Deepseek-Data"
    tokenizer, turns, scores = _saved(network, _chat_tokenizer(), folder), [], []
    for step in f"{QUESTION} {RESPONSE}".split("\n\n"):
        turns += [{"role": "user", "content": step}, {"role": "assistant", "content": "+"}]
        logits = _logits(network, tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False)))
        scores.append(logits[-3, [tokenizer.encode(sign)[-1] for sign in "+-"]].softmax(0)[0])
    return folder, torch.stack(scores)


def qwen(root):
    network, width = _classifier("qwen2"), SIZES["hidden_size"]
    network.score = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    tokenizer = _saved(network, _chat_tokenizer(), folder := root / "qwen", "Qwen2ForProcessRewardModel")
    contents = {
        "system": "Please reason step by step, and put your final answer within \\boxed{}.",
        "user": QUESTION,
        "assistant": "<extra_0>".join([*RESPONSE.split("\n\n"), ""]),
    }
    turns = [{"role": role, "content": content} for role, content in contents.items()]
    ids = tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False))
    at_tags = torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>")
    return folder, _logits(network, ids)[at_tags].softmax(1)[:, 1]


def skywork(root, architecture="Qwen2ForCausalLM"):
    network, folder = tiny_language_model("qwen2", **SIZES), root / "skywork"
    network.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(SIZES["hidden_size"], 1)})
    tokenizer = _saved(network, _chat_tokenizer(), folder, architecture)
    (folder / "model.safetensors").unlink()
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    ids, places = tokenizer.encode(f"{tokenizer.bos_token}{QUESTION}\n"), []
    for line in RESPONSE.split("\n"):
        ids += tokenizer.encode(line) + tokenizer.encode("\n")[-1:]
        places += [len(ids) - 1] if line else []
    hidden = network.model(torch.tensor([ids])).last_hidden_state[0, places]
    return folder, network.v_head.summary(hidden)[:, 0].sigmoid().detach()


PUBLISHED = [trl, math_shepherd, rlhflow, qwen, skywork]
