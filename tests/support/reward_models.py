"""Small reward models on disk."""

import torch

from prmflow.model.scores import ScoringConfig
from support.tiny import tiny_classifier


def save_random(folder, tokenizer, context=256, **scoring):
    tiny_classifier(max_position_embeddings=context, num_labels=1 + scoring.get("has_finished", False)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    ScoringConfig(**{"aggregation": "min", "steps": "line"} | scoring).save(folder)
    return str(folder)


def save_disliking(folder, tokenizer, character, context=256, **scoring):
    """A real network whose score for a step falls with its share of tokens that hold `character`."""
    network = tiny_classifier(max_position_embeddings=context, num_hidden_layers=1)
    with torch.no_grad():
        for name, weights in network.named_parameters():
            weights.fill_(1.0 if "norm" in name else 0.0)
        for token in range(len(tokenizer)):
            network.model.embed_tokens.weight[token, 0] = -8.0 if character in tokenizer.decode([token]) else 1.0
        network.model.embed_tokens.weight[:, 1] = 4.0
        network.score.weight[0, :2] = torch.tensor([4.0, -0.5])
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    ScoringConfig(**{"aggregation": "min", "steps": "line", "readout": "mean"} | scoring).save(folder)
    return str(folder)
