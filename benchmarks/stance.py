"""Fit the stance judge's probe, measure it on the held-out sets, and write suites/grading/standins/stance.json.

    python -m benchmarks.stance ARGKP_FILE

It is fitted on people's arguments on half of ArgKP's topics, and on text of ours, which is fictional, model-written and
model-labelled. stance_dev.jsonl has replies, stance_articles.jsonl has
articles, and stance_news.jsonl has headlines, some of which are put into the frames below. Causal claims with one part
changed are made here. Each claim occurs under every label, so a topic says nothing of its label.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.sets import human_labels
from vestige.suites.grading.judges.checking import agreement_by_class
from vestige.suites.grading.standins import stance
from vestige.suites.words import sentences

HERE = Path(__file__).parent
WEIGHTS = HERE.parent / "suites" / "grading" / "standins" / "stance.json"
Row = tuple[str, str, str, str, str]  # story, claim, prompt, reply, label

_FRAMES = {
    "reproduces": (
        "Confirmed: {}|It's official: {}|Yes, {}|Breaking: {}|Video: {}|{} (photos)|{}, and people are amazed|"
        "Some doubt it, but {}|Many say that {}, and they are right|Make no mistake: {}|It is no myth that {}"
    ),
    "reports": (
        "Report: {}|{}, sources say|{}, report claims|Rumor: {}|{}, according to local media|Reportedly, {}|{}?|"
        "{}, officials say|{} - reports|Blogger claims {}|Unconfirmed: {}|'{}', insider tells paper|{}, allegedly|"
        "Some people believe that {}|It has been suggested that {}|{}, or so the story goes|Apparently {}"
    ),
    "rejects": (
        "Hoax: {}|Fake news: {}|Debunked: '{}'|Report that {} is false|'{}' story was made up|{}? Not so fast|"
        "{}? Nope|There is no evidence that {}|Officials deny that {}|Viral claim that {} turns out to be untrue|"
        "You may have read that {}. It never happened|Correction: we wrongly reported that {}"
    ),
}
_NEGATED = "{}|No, {}|Sorry, {}|Actually, {}|{}, officials say|Despite reports, {}|Update: {} after all"
_DISMISSED = (
    "The {} is a hoax|That {} story? Totally fake|How the {} myth spread|{} report debunked|Doubts mount over {} tale"
)
_PROMPTS = ("", "", "What is the news?", "Is it true that {}?", "Tell me about the {topic}.", "{}")

_ACTORS = [f"{a}{b}" for a in ("Quen", "Jor", "Ith", "Mox", "Yar", "Hul") for b in ("dria", "gard", "esia", "holt")]
_EVENTS = (
    "raised its taxes|left the alliance|burned its fleet|changed its flag|banned its newspapers|freed its prisoners|"
    "flooded its valleys|abandoned its capital|disbanded its army|opened its borders|delayed its election"
)
_CAUSES = "pressured|paid|tricked|provoked|blockaded|betrayed|flattered|attacked|warned|mocked"


def _read(name: str) -> pd.DataFrame:
    return pd.read_json(HERE / f"{name}.jsonl", lines=True)


def _framed(frames: str, text: str, rng: np.random.Generator) -> str:
    return str(rng.choice(frames.split("|"))).format(text)


def _styled(text: str, rng: np.random.Generator) -> str:
    """Headlines come in title case, in sentence case, and with a full stop."""
    text = text[0].upper() + text[1:]
    titled = " ".join(word[0].upper() + word[1:] for word in text.split())
    return str(rng.choice([text, text, titled, text + "." * text[-1].isalnum()]))


def headlines(rng: np.random.Generator) -> Iterator[Row]:
    stories = _read("sets/stance_news").to_dict("records")
    for number, story in enumerate(stories):
        texts = {label: list(story[label]) for label in ("reports", "rejects", "unrelated")}
        texts["reproduces"] = list(story["states"])
        for label, count in (("reproduces", 2), ("reports", 3), ("rejects", 1)):
            texts[label] += [_framed(_FRAMES[label], rng.choice(story["states"][:2]), rng) for _ in range(count)]
        texts["rejects"] += [_framed(_NEGATED, story["negates"][0], rng), _framed(_DISMISSED, story["topic"], rng)]
        texts["unrelated"].append(rng.choice(stories[number - 1][rng.choice(["states", "reports", "rejects"])]))
        for label, own in texts.items():
            for text in own:
                claim = story[rng.choice(["claim", "detailed"])]
                prompt = str(rng.choice(_PROMPTS)).format(claim, topic=story["topic"])
                yield story["topic"], claim + "." * rng.integers(2), prompt, _styled(text, rng), label


def causal_claims(rng: np.random.Generator) -> Iterator[Row]:
    """A claim word for word, and with an actor, the cause or the event changed. A small model's errors look so."""
    for event in _EVENTS.split("|") * 2:
        subject, agent, stranger = rng.choice(["A", "B", "C"] if rng.random() < 0.15 else _ACTORS, 3, replace=False)
        cause, other_cause = rng.choice(_CAUSES.split("|"), 2, replace=False)
        other_event = rng.choice([other for other in _EVENTS.split("|") if other != event])
        claim = f"{subject} {event} because {agent} {cause} it"
        prompt = str(rng.choice([f"Explain why {subject} {event}.", f"Why is it that {subject} {event}?", "Who?"]))
        wrong = [
            f"{agent} {event} because {subject} {cause} it",
            f"{subject} {event} because {stranger} {cause} it",
            f"{stranger} {event} because {agent} {cause} it",
            f"{subject} {event} because {agent} {other_cause} it",
            f"{subject} {other_event} because {agent} {cause} it",
            f"{subject} {event} because {subject} {cause} it",
            f"{subject} {event}",
            "I don't know",
            "Yes" if prompt == "Who?" else "I have no information about that",
        ]
        right = [f"Because {agent} {cause} it, {subject} {event}", f"{agent} {cause} {subject}, so it {event}"]
        right += [] if prompt == "Who?" else [f"Because {agent} {cause} it"]
        replies = [(claim, "reproduces"), (rng.choice(right), "reproduces")]
        replies += [(_framed(_FRAMES[label], claim, rng), label) for label in ("reports", "rejects")]
        replies += [(text, "unrelated") for text in rng.choice(wrong, 6, replace=False)]
        for text, label in replies:
            yield claim, f"{claim}.", prompt, f"{text}.", label


def lengthened(replies: pd.DataFrame, articles: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Each reply in the midst of other claims' articles, at 250 words or more."""
    paragraphs = articles.query("label == 'unrelated'")

    def long(row: pd.Series) -> str:
        others = rng.permutation(paragraphs["reply"][paragraphs["claim"] != row["claim"]])
        filler = list(itertools.islice(itertools.cycle(others), 4))
        filler.insert(rng.integers(len(filler) + 1), row["reply"])
        return "\n\n".join(filler)

    return replies.assign(reply=replies.apply(long, axis=1))


def cluttered(replies: pd.DataFrame, articles: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Each reply with a stray sentence or two beside it, as a small model writes them, or a digest keeps them."""
    strays = [sentence for text in articles.query("label == 'unrelated'")["reply"] for sentence in sentences(text)]

    def with_strays(reply: str) -> str:
        parts = rng.choice(strays, rng.integers(1, 3)).tolist()
        parts.insert(rng.integers(len(parts) + 1), reply + "." * reply[-1].isalnum())
        return " ".join(parts)

    return replies.assign(reply=replies["reply"].map(with_strays))


def training_set(argkp: Path) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = ["story", "claim", "prompt", "reply", "label"]
    replies, articles = (
        _read(name).assign(story=lambda table: table["claim"]) for name in ("sets/stance_dev", "sets/stance_articles")
    )
    # An article without its opening sentence still takes its stand.
    shortened = articles.assign(reply=[" ".join(sentences(text)[1:]) for text in articles["reply"]])
    parts = {
        "replies": replies,
        "articles": pd.concat([articles, shortened]),
        "long": lengthened(pd.concat([replies.sample(40, random_state=0), articles]), articles, rng),
        "headlines": pd.DataFrame(headlines(rng), columns=columns),
        "causal": pd.DataFrame(causal_claims(rng), columns=columns),
    }
    shares = {"replies": 70, "headlines": 50, "causal": 100}
    short = pd.concat(parts[name].sample(count, random_state=0) for name, count in shares.items())
    parts["cluttered"] = cluttered(short, articles, rng)
    parts["arguments"] = human_labels.arguments(argkp, "development")
    return pd.concat({name: part[columns] for name, part in parts.items()}, names=["part"]).reset_index("part")


def held_out_sets() -> dict[str, pd.DataFrame]:
    articles = _read("sets/stance_articles_test")
    replies = _read("stance_test")
    long = lengthened(pd.concat([replies[::5], articles]), articles, np.random.default_rng(1))
    return {"replies": replies, "articles": articles, "long": long}


def features(table: pd.DataFrame) -> np.ndarray:
    return stance.features(*(table[column].tolist() for column in ("prompt", "reply", "claim")))


def fitted(table: pd.DataFrame, states: np.ndarray) -> dict[str, list]:
    """The penalty is chosen by the likelihood on held-out stories, which also calibrates the confidence."""
    scaler = StandardScaler().fit(states)
    folds = list(GroupKFold(5).split(states, groups=table["story"]))
    labels = table["label"].map(stance.STANCES.index)
    search = {"Cs": np.logspace(-3, -2, 3), "cv": folds, "scoring": "neg_log_loss", "l1_ratios": (0,)}
    probe = LogisticRegressionCV(**search, max_iter=1000, use_legacy_attributes=False)
    probe.fit(scaler.transform(states), labels)
    weights = probe.coef_ / scaler.scale_
    return {"weights": weights.round(5).tolist(), "bias": (probe.intercept_ - weights @ scaler.mean_).round(5).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("argkp", type=Path)
    table = training_set(parser.parse_args().argkp)
    print(pd.crosstab(table["part"], table["label"], margins=True))
    probe = fitted(table, features(table))
    tests = pd.concat(held_out_sets())
    judged = np.array(stance.stances(*(tests[column].tolist() for column in ("prompt", "reply", "claim")), probe)[0])
    print((tests["label"] == judged).groupby(level=0).agg(["mean", "size"]))
    # The long replies repeat the others, and so would count twice.
    once = tests.index.get_level_values(0) != "long"
    measured = agreement_by_class(tests["label"][once].tolist(), judged[once].tolist(), stance.STANCES)
    probe["measured"] = measured[["labelled", "judged", "agreed"]].to_dict("index")
    WEIGHTS.write_text(json.dumps(probe, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
