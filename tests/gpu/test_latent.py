"""Latent attention's families are within bfloat16's error of transformers at their real sizes."""

import pytest

from tests.support.bfloat16 import assert_as_close_as_transformers
from tests.support.families import family_checkpoint

# These are the layers of DeepSeek-V2-Lite and GLM-4.7-Flash, with fewer experts.
V2_LITE = {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408}
V2_LITE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
V2_LITE |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
GLM = V2_LITE | {"intermediate_size": 10240, "moe_intermediate_size": 1536, "rms_norm_eps": 1e-5}
GLM |= {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768}
GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256}


@pytest.mark.parametrize(("name", "sizes"), [("deepseek_v2", V2_LITE), ("glm4_moe_lite", GLM)])
def test_real_layer_sizes(name, sizes, tmp_path):
    folder = family_checkpoint(tmp_path, name, initializer_range=0.03, **sizes)
    assert_as_close_as_transformers(folder)
