"""The kernels that add LoRA adapters to the matmuls of linear layers and of experts."""
