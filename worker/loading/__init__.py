"""Loads a model's weights from safetensors files.

`weights.py` allocates each tensor in the form that the backend's ops take, and `filling.py`
schedules the copies in `copying.py`. `checkpoint.py` checks the files against those allocations and
then runs the copies. `formats/` reads each file format's matrices, and `regrouping.py` fits
quantized ones to a rank's fused matrices.
"""
