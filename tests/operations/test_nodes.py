"""Training under a launcher, and across an interruption."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file

from prmflow.config.model_stages import TrainParams
from prmflow.config.params import RuntimeParams
from prmflow.core.errors import RunError
from prmflow.data.builtin import builtin_problems
from prmflow.model.scores import ScoringConfig
from prmflow.training.launch import train_model
from support.labelled import labelled_trees, saved
from support.small import running
from support.tiny import tiny_language_model
from support.waiting import wait_for

TWO_NODES = """\
for node in 0 1; do
  {python} -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1 \\
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29500 --rdzv-id test "$@" &
  launchers="$launchers $!"
done
for launcher in $launchers; do wait $launcher || exit; done
"""


@pytest.fixture
def train(tmp_path, backbone):
    trees = [saved(labelled_trees(builtin_problems(60)), tmp_path / "trees.jsonl")]

    def run(name, runtime, **options):
        params = TrainParams(
            **{"backbone": backbone, "precision": "fp32", "learning_rate": 1e-3, "batch_size": 4} | options
        )
        report = train_model(params, trees, tmp_path / name, ScoringConfig(), runtime, tmp_path / "checkpoints")
        return [point["loss"] for point in report["curve"]], load_file(tmp_path / name / "model.safetensors")

    return run


def kill_a_rank_after_a_checkpoint(training, folder, pattern):
    wait_for(lambda: training.done() or any(folder.glob(pattern)))
    running("prmflow.training.rank", psutil.Process())[0].kill()
    with pytest.raises(RunError, match="A training process ended"):
        training.result()


@pytest.mark.usefixtures("bubblewrap")
def test_two_launchers_as_two_nodes_train_the_model_of_one_process(train, tmp_path, monkeypatch):
    (tmp_path / "nodes.sh").write_text(TWO_NODES.format(python=shlex.quote(sys.executable)))
    monkeypatch.setenv("SCRIPT", str(tmp_path / "nodes.sh"))
    # torch's rendezvous listens on every interface, so it gets a network that has only loopback.
    launcher = "bwrap --dev-bind / / --unshare-net env GLOO_SOCKET_IFNAME=lo sh $SCRIPT"
    (losses, weights), (expected_losses, expected) = (
        train("nodes", RuntimeParams(launcher=launcher), zero_stage=2),
        train("alone", RuntimeParams()),
    )
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert losses[-1] < losses[0] - 0.01
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("processes", "options"),
    [
        (2, {"zero_stage": 3}),
        (2, {"zero_stage": 3, "precision": "bf16", "offload": "all"}),
        (2, {"zero_stage": 2, "precision": "bf16"}),
        (1, {"lora_rank": 2, "tune_epochs": 1, "precision": "bf16"}),
    ],
)
def test_a_resumed_training_gives_the_weights_of_an_unbroken_one(train, tmp_path, tokenizer, capfd, processes, options):
    tiny_language_model(initializer_range=0.05, attention_dropout=0.1).save_pretrained(tmp_path / "with-dropout")
    tokenizer.save_pretrained(tmp_path / "with-dropout")
    options = options | {"backbone": str(tmp_path / "with-dropout")}
    offload = options.pop("offload", "auto")
    runtime = RuntimeParams(processes=processes, offload=offload, checkpoint_seconds=0)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, "broken", runtime, **options)
        kill_a_rank_after_a_checkpoint(training, tmp_path / "checkpoints", "*/*-ranks-*/step-5")
    losses, weights = train("broken", runtime, **options)
    assert "train: resuming after step" in capfd.readouterr().err
    expected_losses, expected = train("unbroken", RuntimeParams(processes=processes, offload=offload), **options)
    assert losses == expected_losses
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_a_checkpoint_of_other_parameters_is_not_resumed(train, tmp_path, capfd):
    with ThreadPoolExecutor() as pool:
        training = pool.submit(train, "first", RuntimeParams(checkpoint_seconds=0), epochs=20)
        kill_a_rank_after_a_checkpoint(training, tmp_path / "checkpoints", "*/*/state.json")
    assert len(train("second", RuntimeParams(), epochs=1)[0]) == 15
    assert "resuming" not in capfd.readouterr().err
