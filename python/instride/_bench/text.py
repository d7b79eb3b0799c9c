"""Generated text for the training examples, the same on every machine."""

import random

# One word of each line, in this order, makes a sentence.
_GRAMMAR = (
    "The A Each Every Another That One No",
    "old small quiet heavy narrow yellow patient distant clever restless wooden northern",
    "miller sailor teacher barge engine heron farmer weaver doctor painter badger keeper",
    "often rarely slowly always gladly never sometimes quickly",
    "carries watches follows mends paints weighs finds counts leaves crosses opens remembers",
    "the a some her his their this our",
    "basket ladder letter bridge garden lantern barrel window anchor blanket orchard wagon",
    "near behind under beside beyond above outside past",
    "the",
    "river. market. harbour. meadow. chapel. station. forest. village. quarry. tower.",
)


def paragraphs() -> list[bytes]:
    """A thousand, each of 2 to 8 sentences."""
    chance = random.Random(0)  # Only its `random` keeps one sequence in every version of Python.
    lines = [line.split() for line in _GRAMMAR]

    def below(count: int) -> int:
        return int(chance.random() * count)

    return [
        " ".join(words[below(len(words))] for words in lines * (2 + below(7))).encode()
        for _ in range(1000)
    ]
