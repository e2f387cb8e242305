"""Collects the families that Headrace implements. Any other goes to the transformers fallback."""

from importlib import import_module
from pkgutil import iter_modules

from headrace.checkpoint.families import dense, hybrid, moe
from headrace.checkpoint.families.family import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for folder in (dense, moe, hybrid)
    for file in iter_modules(folder.__path__, f"{folder.__name__}.")
    for model_type, family in import_module(file.name).FAMILIES.items()
}
"""This joins the `FAMILIES` of every file in the subfolders. The keys are values of `model_type`.

One that ends in "_text" is the text model of a multimodal family. It also matches the whole model's
type, which has no such suffix.
"""
