"""A frozen backbone's features: its prompt, its forward pass, and a cache so that no step is computed twice."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from prmflow.config.hub import backbone_source
from prmflow.config.model_stages import TrainParams
from prmflow.core.errors import InputError
from prmflow.core.files import atomic_write, digest
from prmflow.core.progress import Progress, beat, note
from prmflow.hardware.devices import device, loading_dtype, resolved, speed_up
from prmflow.model.attention import shares_prefixes
from prmflow.model.classifier import blocks_of, logit_scale, stored_head, without_load_report
from prmflow.model.encoder import Encoded, Encoder
from prmflow.model.network import arithmetic_tokens, context_length
from prmflow.model.packing import span_means
from prmflow.model.preambles import Preambles
from prmflow.model.prefixes import PrefixReader, Tokens, trie_size
from prmflow.model.scores import Framing, ScoringConfig
from prmflow.training.backbone import backbone_config, final_norm, layers_at, load_classifier, outputs_of
from prmflow.training.objective import get_objective
from prmflow.training.parent import is_classifier, parent_of

TASK = "Check this solution step by step. It may contain a mistake.\n\nProblem: "
BEFORE_STEPS = "\nSolution:\n"
REPLY, MESSAGE = "<a reply>", "<the message>"

PASS_TOKENS = 2048

FORMAT = 1
"""It is part of the folder's name, so features of another format are computed anew."""

READOUTS = {"last": [0], "mean": [1], "question": [2], "both": [1, 2], "tokens": [0]}
"""The stored spans that each averages. For `tokens`, each token is a row of its own."""

Steps = Mapping[str, Sequence[Encoded]]
"""For each problem's id, sequences that score one part of a step each."""


class NextTokens(NamedTuple):
    """The part of a language model's own head that predicts digits and operators."""

    tokens: tuple[int, ...]
    weights: Tensor  # [tokens, hidden size]


class FrozenBackbone:
    def __init__(
        self, params: TrainParams, layers: Sequence[int], precision: str, by_token: bool, is_incremental: bool
    ) -> None:
        network = load_classifier(params, loading_dtype(precision), outputs_of(params), max(layers))
        self._network = network.to(device()).eval()
        self._layers, self._body, self._by_token = layers, self._network.base_model, by_token
        speed_up(self._body, precision)
        self._norm, self._earlier, self._preambles = final_norm(self._body), list[Tensor](), Preambles()
        self._reader = PrefixReader(self._network) if is_incremental else None
        # Families number their `hidden_states` in different ways, and those would keep every layer's.
        for layer in layers[:-1]:
            blocks_of(self._body)[layer - 1].register_forward_hook(self._keep)
        self._body.register_forward_pre_hook(lambda *_: self._earlier.clear())
        self._body.register_forward_hook(self._join)

    @torch.inference_mode()
    def features(self, parts: Sequence[Encoded]) -> Tensor:
        """[rows, spans, layers, hidden size]. A row is a token, or a part: its last token, then its pooled spans."""
        rows = [self._rows(each.spans(*each.ends)) for each in parts]
        spans = [(each.tokens, [span for row in own for span in row]) for each, own in zip(parts, rows, strict=True)]
        if self._reader and shares_prefixes(self._network.config, max(len(each.tokens) for each in parts)):
            means = torch.cat(list(_incremental_means(self._reader, spans))).cpu()
        else:
            means = span_means(self._network, spans, self._hidden_states, PASS_TOKENS, self._preambles)
        return means.view(sum(map(len, rows)), len(rows[0][0]), len(self._layers), -1)

    def _rows(self, spans: Sequence[range]) -> list[list[range]]:
        return [[range(token, token + 1)] for token in spans[0]] if self._by_token else [[spans[0][-1:], *spans]]

    def _hidden_states(self, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        hidden: Tensor = self._body(**inputs).last_hidden_state
        return hidden.flatten(0, 1)[positions]

    def _keep(self, block: Any, inputs: Any, output: Any) -> None:
        self._earlier.append(self._norm(output[0] if isinstance(output, tuple) else output))

    def _join(self, body: Any, inputs: Any, output: Any) -> None:
        """The chosen layers' hidden states after the final norm, as a model truncated there would give them."""
        output.last_hidden_state = torch.cat([*self._earlier, output.last_hidden_state], 2)


def _incremental_means(reader: PrefixReader, sequences: Sequence[tuple[Tokens, list[range]]]) -> Iterator[Tensor]:
    spans = (own for _, own in sequences)
    for cached in reader.read([(None, tokens) for tokens, _ in sequences]):
        yield reader.span_means([each.slots[span.start : span.stop] for each in cached for span in next(spans)])


class FeatureStore:
    def __init__(self, root: Path, params: TrainParams, scoring: ScoringConfig, is_incremental: bool = False) -> None:
        """`params` must name the backbone by a revision that does not move.

        `scoring` is a trained head's if it has a readout, and the features are then of the kind that it was fitted on.
        A store that `is_incremental` keeps the keys and values of what it has read, for solutions that grow.
        """
        source, question = backbone_source(params), params.frozen.question
        self.tokenizer, self._params, self._precision = source.load(AutoTokenizer), params, resolved(params.precision)
        self.backbone_name, self._damaged, self._is_incremental = source.name, set[Path](), is_incremental
        config = (whole := backbone_config(params)).get_text_config()
        self.context, self._width, self._last_layer = (
            context_length(config),
            config.hidden_size,
            config.num_hidden_layers,
        )
        self.layers = layers_at(whole, params.frozen.depths)
        prompt = scoring.prompt if scoring.readout else _prompt_for(self.tokenizer, question) if question else None
        # Three classes have no one chance to multiply, and a loss on pairs learns no chances at all.
        objective = get_objective(params)
        can_multiply = not prompt and objective.classes == objective.steps_per_term == 1
        self._by_token = scoring.readout == "tokens" if scoring.readout else can_multiply
        pooled = ["last", "mean", "question", "both"] if prompt else ["last", "mean"]
        self.readouts = ["tokens"] if self._by_token else pooled
        self.scoring = replace(
            scoring,
            readout=self.readouts[-1],
            prompt=prompt,
            precision="fp32" if params.precision == "fp32" else "auto",
        )
        self.encoder = Encoder(self.tokenizer, replace(self.scoring, readout=pooled[-1]))
        # The view and the prompt are in each step's own key, through its tokens.
        kind = "tokens" if self._by_token else bool(prompt)
        # Features that were stored under LongRoPE's short scale are not those of today's model.
        rope = ["long"] * ("long_factor" in (getattr(config, "rope_parameters", None) or {}))
        self._folder = root / digest(source.name, source.revision, self.layers, self._precision, kind, FORMAT, *rope)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._folder.touch()  # `prmflow gc` spares the folder that was used last.

    @cached_property
    def _backbone(self) -> FrozenBackbone:
        return FrozenBackbone(self._params, self.layers, self._precision, self._by_token, self._is_incremental)

    def next_tokens(self, layer: int) -> NextTokens | None:
        """The language model's head reads the last layer only, and a surprise belongs to a single token."""
        return self._next_tokens if self._by_token and layer == self._last_layer else None

    @cached_property
    def _next_tokens(self) -> NextTokens | None:
        """None if the backbone came without that head. A model of prmflow's has the rows that it was exported with."""
        source, tokens = backbone_source(self._params), arithmetic_tokens(self.tokenizer)
        if is_classifier(source.config()):
            tokens = parent.scoring.next_tokens if (parent := parent_of(self._params)) else ()
            return NextTokens(tokens, stored_head(source)["weight"][1 : len(tokens) + 1]) if tokens else None
        with without_load_report():
            network, report = source.load(AutoModelForCausalLM, dtype="auto", output_loading_info=True)
        if report["missing_keys"] or not tokens:
            return None
        weights = network.get_output_embeddings().weight.detach()[list(tokens)].float() * logit_scale(network.config)
        # A shift that all share changes no chance, and logits near 0 keep more of their precision in bf16.
        return NextTokens(tokens, weights - weights.mean(0))

    def unload(self) -> None:
        self.__dict__.pop("_backbone", None)

    def rows_of(self, part: Encoded) -> int:
        return len(part.spans(*part.ends)[0]) if self._by_token else 1

    def fill(self, steps: Steps, title: str | None = None) -> None:
        """Computes the missing features. Problems share a forward pass, and are saved as soon as it ends."""
        missing = {problem: own for problem in steps if (own := self._missing(problem, steps[problem]))}
        sizes = {problem: trie_size(each.tokens for each in own) for problem, own in missing.items()}
        with Progress(title or "", sum(sizes.values()), "tokens", quiet=not title) as progress:
            for problems in _batch_problems(sizes):
                features = self._backbone.features([each for problem in problems for each in missing[problem]])
                if not features.isfinite().all():
                    raise InputError(f"{self._params.backbone} gives NaN. Check it, or set train.precision to fp32.")
                rows = [sum(map(self.rows_of, missing[problem])) for problem in problems]
                for problem, own in zip(problems, features.split(rows), strict=True):
                    self._add(problem, missing[problem], own)
                progress.advance(sum(sizes[problem] for problem in problems))

    def features(self, steps: Steps, readout: str, layer: int) -> Tensor:
        """[rows, hidden size] in fp32, in the order given."""
        features, row = torch.empty(sum(self.rows_of(each) for own in steps.values() for each in own), self._width), 0
        for problem, own in steps.items():
            stored = self._stored(problem)
            if any(_key(each) not in stored for each in own):
                self.fill(steps)
                stored = self._stored(problem)
            for each in own:
                spans = stored[_key(each)][..., READOUTS[readout], self.layers.index(layer), :]
                features[row : (row := row + self.rows_of(each))] = spans.float().mean(-2)
        return features

    def _missing(self, problem: str, steps: Iterable[Encoded]) -> list[Encoded]:
        beat()
        stored = self._stored(problem)
        return [each for key, each in {_key(each): each for each in steps}.items() if key not in stored]

    def _stored(self, problem: str) -> dict[str, Tensor]:
        file = self._file(problem)
        try:
            return load(file.read_bytes())
        except FileNotFoundError:
            return {}
        except SafetensorError:
            if file not in self._damaged:
                self._damaged.add(file)
                note(f"warning: {file} is damaged, so the features of its problem are computed again.")
            return {}

    def _add(self, problem: str, steps: Sequence[Encoded], features: Tensor) -> None:
        dtype = torch.float32 if self._precision == "fp32" else torch.bfloat16
        parts = features.split(list(map(self.rows_of, steps))) if self._by_token else features.unbind()
        new = {_key(each): own.to(dtype, copy=True) for each, own in zip(steps, parts, strict=True)}
        # Two workers may be scoring solutions of one problem.
        with FileLock(self._folder / "lock"), atomic_write(self._file(problem)) as draft:
            save_file(self._stored(problem) | new, draft, {"format": str(FORMAT)})

    def _file(self, problem: str) -> Path:
        return self._folder / problem[:2] / f"{problem}.safetensors"


def _prompt_for(tokenizer: Any, question: str) -> Framing:
    """Puts the solution in a user turn that ends with `question`."""
    opening, closing = "", "\nAnswer:"
    if tokenizer.chat_template:
        # The second user turn is used, since the first has a system prompt, which costs tokens and may be dated.
        said = [("user", "Hello."), ("assistant", REPLY), ("user", MESSAGE)]
        turns = [{"role": role, "content": content} for role, content in said]
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        opening, _, closing = text.partition(REPLY)[2].partition(MESSAGE)
        opening = opening.lstrip().removeprefix(tokenizer.eos_token or "").lstrip()
    return Framing(opening + TASK, BEFORE_STEPS, f"\n{question}{closing}")


def _key(step: Encoded) -> str:
    return digest(step.tokens, [span.start for span in step.spans(*step.ends)])


def _batch_problems(sizes: Mapping[str, int]) -> Iterable[list[str]]:
    group, total = list[str](), 0
    for problem, size in sizes.items():
        if group and total + size > PASS_TOKENS:
            yield group
            group, total = [], 0
        group.append(problem)
        total += size
    if group:
        yield group
