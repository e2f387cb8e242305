"""Loads a model's weights from safetensors files.

`weights.py` allocates each tensor in the form that the backend's ops take, and `checkpoint.py`
checks the files against those allocations and then runs the loaders in `copying.py`. `formats/`
reads each file format's matrices, and `regrouping.py` fits quantized ones to a rank's fused ones.
"""
