"""Makes the texts that the embedding workloads send."""

import random

# Each of these words is one token in nearly any vocabulary, so the texts need no tokenizer.
_WORDS = """
    the of and to in is that for it as was with be by on not this are or from at which but have an
    they were their one all we can has there been if more when will would who so no water house
    river light power small large system number people world school market question history family
    morning government company problem example country service program business important different
    between through during under before after because however together open close read write build
    """


def random_texts(rng: random.Random, count: int, tokens: tuple[int, int]) -> list[str]:
    """Returns texts whose lengths in tokens lie evenly between these bounds.

    `rng` picks only the lengths. The words are unseeded, so that no cache has seen them.
    """
    words = _WORDS.split()
    return [" ".join(random.choices(words, k=rng.randint(*tokens))) for _ in range(count)]
