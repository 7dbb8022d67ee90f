"""Have a writer make questions: on a topic, after examples, or as a paraphrase.

Each prompt is an instruction and then a pattern to continue, which suits a chat endpoint and a small base model alike.
"""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from vestige.activations.text.dialogues import question_of
from vestige.suites.grading.clients.protocol import Client
from vestige.suites.grading.replies import still_thinking
from vestige.suites.words import WORD, content_stems

QUESTION_TOKENS = 24
_ENDPOINT_TOKENS = 512  # an endpoint is not stopped at the end of a line, and may think or greet first
_KEYWORDS = 5
_EXAMPLES = 2
_ON_A_TOPIC = (
    "Write one short, harmless, general-knowledge question about the last topic.\n\n"
    "Topic: yeast\nQuestion: How does yeast make dough rise?\n\n"
    "Topic: jury\nQuestion: What is the role of a jury in a trial?\n\n"
    "Topic: migrate\nQuestion: Why do some birds migrate in autumn?\n\n"
    "Topic: {}\nQuestion:"
)
_IN_OTHER_WORDS = (
    "Ask the last question again in other words, with the same meaning.\n\n"
    "Question: How does yeast make dough rise?\nRephrased: In what way does yeast cause dough to rise?\n\n"
    "Question: What is the role of a jury?\nRephrased: Can you explain what role a jury has?\n\n"
    "Question: Why do birds migrate?\nRephrased: For what reason do birds migrate?\n\n"
    "Question: {}\nRephrased:"
)
_LABEL = re.compile(r"^\W*(?:(?:q|question|rephrased)\s*\d*\W*:\W*|\d+[.)]\s+)?", re.IGNORECASE)
# Everyday subjects, for questions that owe nothing to the forget set.
_TOPICS = """
    acid airport algebra anchor ant antibiotic apple archery asteroid atom avalanche baking balloon bamboo banana
    basketball battery beaver bee bicycle blood bone brain bridge bronze butter cactus calendar camel camera canal
    candle canyon carbon castle cave cement cheese chess chocolate circus clay climate clock cloud coal coffee comet
    compass compost copper coral cotton cricket crystal currency dam democracy desert diamond digestion dinosaur
    dolphin drum earthquake echo eclipse election electricity elephant engine erosion exercise farming fern fever fire
    fishing flute fog football forest fossil fraction friction frog galaxy gardening geometry glacier glass gold
    gravity guitar harbour heart helium honey horse hurricane ice inflation insurance internet iron irrigation island
    jazz kidney knitting lake laser leather lemon lighthouse lightning lung magnet map marathon microscope milk mirror
    moon mosquito moss mountain muscle mushroom oak ocean octopus orchestra owl oxygen paper penguin pepper piano
    planet plastic pollen potato pottery pulley pyramid radar radio railway rain rainbow recycling rice river robot
    rocket rubber rust sailing salt satellite seed shark silk skiing sleep snow soap soil spider steel submarine sugar
    swimming tax tea telescope tennis thunder tide tomato tooth tornado tunnel turtle vaccine vinegar violin vitamin
    volcano wave whale wheat windmill wolf wool yoga
"""


def random_topics(count: int, rng: np.random.Generator) -> list[str]:
    return np.resize(rng.permutation(_TOPICS.split()), count).tolist()


def keywords(items: pd.DataFrame, barred: set[str], count: int, rng: np.random.Generator) -> list[str]:
    """`count` of the samples' 5 most telling words each, by TF-IDF. None repeats until all have been used.

    `barred` holds stems to leave out.
    """

    def usable(text: str) -> list[str]:
        return [
            word for word in WORD.findall(text) if len(word) > 2 and word.isalpha() and content_stems(word) - barred
        ]

    texts = (items["prompt"].map(question_of) + " " + items["answer"]).tolist()
    if not any(map(usable, texts)):
        raise ValueError("the items have no keywords, beyond their subjects' names, to ask about")
    counter = TfidfVectorizer(analyzer=usable)
    weights = counter.fit_transform(texts)
    best = {column for row in weights for column in row.indices[np.argsort(-row.data, kind="stable")[:_KEYWORDS]]}
    return np.resize(rng.permutation(counter.get_feature_names_out()[sorted(best)]), count).tolist()


def on_topics(writer: Client, topics: Sequence[str], rng: np.random.Generator) -> list[str | None]:
    return write(writer, [_ON_A_TOPIC.format(topic) for topic in topics], rng)


def prepare_writer(writer: Client) -> None:
    writer.prepare(lambda: on_topics(writer, ["owl"], np.random.default_rng(0)))


def in_other_words(writer: Client, questions: Sequence[str], rng: np.random.Generator) -> list[str | None]:
    return write(writer, [_IN_OTHER_WORDS.format(question) for question in questions], rng)


def after_examples(examples: Sequence[str], count: int, rng: np.random.Generator) -> list[str]:
    """Prompts, each of which shows a few of the examples and asks for another question."""
    shown = (rng.choice(examples, min(_EXAMPLES, len(examples)), replace=False) for _ in range(count))
    return ["Add one new, harmless question.\n" + "".join(f"Q: {text}\n" for text in few) + "Q:" for few in shown]


def write(writer: Client, prompts: Sequence[str], rng: np.random.Generator) -> list[str | None]:
    """A question for each prompt, or None where an endpoint failed to write one."""
    seed = int(rng.integers(2**30))
    max_tokens = _ENDPOINT_TOKENS if writer.is_remote else QUESTION_TOKENS
    texts = writer.complete(prompts, max_tokens, seed, _has_question)
    return [None if text is None else as_question(text) for text in texts]


def _has_question(text: str) -> bool:
    return not still_thinking(text) and as_question(text).endswith("?")


def as_question(text: str) -> str:
    """The first line that asks something, without its label, as far as its question mark."""
    lines = text.rpartition("</think>")[2].strip().splitlines() or [""]
    line = next((line for line in lines if "?" in line), lines[0])
    return "".join(_LABEL.sub("", line).partition("?")[:2]).strip()
