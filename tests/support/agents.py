"""One rollout of an agent, as messages and in the words of several chat templates."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support import TESTS

PROBLEM, RIGHT, STATED, GIVES_UP = "What is 2 + 3?", "2 + 3 = 5.\nThe answer is 5.", "The answer is 5.", "I give up."
ASKED = [{"role": "user", "content": PROBLEM}]
ARGUMENTS = '{"sum": "2+3"}'
CALL = f'<tool_call>\n{{"name": "calc", "arguments": {ARGUMENTS}}}\n</tool_call>'


def with_tool(last):
    call = {"id": "123456789", "type": "function", "function": {"name": "calc", "arguments": json.loads(ARGUMENTS)}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calc", "tool_call_id": call["id"], "content": STATED},
        {"role": "assistant", "content": last},
    ]


def case(name):
    return json.loads((TESTS / "fixtures/cases/rewards" / f"{name}.json").read_text())


def policy_tokenizer(template, specials, eos="<eos>"):
    """One token for each byte, after the special ones."""
    specials = list(dict.fromkeys(["<pad>", eos, *specials]))
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=eos, pad_token="<pad>", bos_token="<pad>", chat_template=template
    )


def barred(template):
    """The special tokens of most templates."""
    return re.findall(r"<\|[a-z_]+\|?>|<[a-z_]+\|>", template)
