"""What prmflow assumes of DeepSpeed's private attributes, checked against the installed DeepSpeed on one rank."""

import os
import subprocess
import sys
from pathlib import Path


def test_the_private_attributes_do_what_training_relies_on(tmp_path):
    """In a process of its own, since DeepSpeed and the process group would outlive the test."""
    env = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    result = subprocess.run([sys.executable, __file__, tmp_path], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "extensions").exists(), "DeepSpeed compiled an extension"


def check(stage, folder):
    import deepspeed
    import torch

    from prmflow.config.model_stages import TrainParams
    from prmflow.hardware.memory import ZeroConfig
    from prmflow.training.deepspeed_internals import checkpoint_files, consolidated_state_dict
    from prmflow.training.trainer import deepspeed_config

    network = torch.nn.Linear(4, 3)
    weights = {name: each.clone() for name, each in network.state_dict().items()}
    config = deepspeed_config(TrainParams(), ZeroConfig(stage, "none"), torch.float32)
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    engine, *_ = deepspeed.initialize(model=network, optimizer=torch.optim.AdamW(network.parameters()), config=config)
    engine.save_checkpoint(str(folder), "tag", save_latest=False)
    assert sorted(checkpoint_files(engine, folder, "tag")) == sorted((folder / "tag").iterdir())
    if stage == 3:
        assert network.weight.numel() == 0
        torch.testing.assert_close(dict(consolidated_state_dict(engine)), weights, atol=0, rtol=0)


if __name__ == "__main__":
    import torch.distributed as dist

    scratch = Path(sys.argv[1])
    dist.init_process_group("gloo", (scratch / "rendezvous").as_uri(), rank=0, world_size=1)
    for zero_stage in (0, 2, 3):
        check(zero_stage, scratch / f"zero{zero_stage}")
    dist.destroy_process_group()
