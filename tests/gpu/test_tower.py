"""Checks Qwen's vision tower at its published width: its results in 16 bits, and its memory."""

import torch

from headrace.ipc.payloads import Span
from headrace.ipc.worker_messages import Step
from tests.support.engine import Engine
from tests.support.vision import Prompts, image_inputs, load_vision_oracle, vision_checkpoint


@torch.inference_mode()
def test_the_largest_picture_fits_the_memory_that_was_reserved(tmp_path):
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    folder = vision_checkpoint(tmp_path, "qwen3_vl", sizes | {"initializer_range": 0.02})
    tower = Engine(
        folder, dtype="bfloat16", mm_processor_kwargs={"max_pixels": 64 * 512}
    ).runner.tower
    tower.load()

    def encode(pixels):
        tower.encode(Step([], [], 0, [], [], [], pictures=[Span(0, 0, b"", pixels)]))
        return tower.outputs[b""]

    picture = Prompts("qwen3_vl").picture(16, 32)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = encode(picture)[0].float()
    assert torch.cuda.max_memory_allocated() - before < tower.working_bytes

    inputs = {name: each.cuda() for name, each in image_inputs("qwen3_vl", [picture]).items()}
    [expected] = load_vision_oracle(folder).model.get_image_features(**inputs).pooler_output
    assert (got - expected).norm() < 0.03 * expected.norm()
