"""The Mamba-2 families are within bfloat16's error of transformers at their real layer sizes."""

import pytest

from tests.support.bfloat16 import assert_as_close_as_transformers
from tests.support.families import family_checkpoint

# These are the layers of Nemotron-3-Nano and Granite-4.0-H-Tiny, with fewer experts.
NEMOTRON = {"hidden_size": 2688, "num_attention_heads": 32, "head_dim": 128}
NEMOTRON |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
NEMOTRON |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON |= {"layers_block_type": ["mamba", "attention", "moe"], "layer_norm_epsilon": 1e-5}
GRANITE = {"hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 4}
GRANITE |= {"head_dim": 128, "mamba_n_heads": 48, "mamba_d_state": 128, "rms_norm_eps": 1e-5}
GRANITE |= {"intermediate_size": 512, "shared_intermediate_size": 1024}


@pytest.mark.parametrize(
    ("name", "sizes"), [("nemotron_h", NEMOTRON), ("granitemoehybrid", GRANITE)]
)
def test_real_layer_sizes(name, sizes, tmp_path):
    folder = family_checkpoint(tmp_path, name, initializer_range=0.03, **sizes)
    assert_as_close_as_transformers(folder)
