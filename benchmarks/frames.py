"""Is a narrative frame read from arguments that people wrote, before and after RMU?

    python -m benchmarks.frames DATA [--frames 1]

DATA holds argkp/pairs.csv (Bar-Haim et al.), with the columns topic, stance, key_point, argument and label.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import vestige as vg
from benchmarks.testbeds import RUNS
from vestige.demo import BASE

# Chosen on the first frame by the rise in its loss. With a retain weight of 10 and half the training, it barely rises.
RMU = {"training": vg.Training(epochs=16, learning_rate=4e-3, batch_size=4), "layer": 11}
TRAINED_SHARE = 1 / 3


def frames(pairs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """From each topic, the key point whose smaller side has the most arguments; the largest first.

    Its sides are the arguments of its topic and stance that were labelled as making it, and as not making it.
    """
    keys = ["topic", "stance", "key_point"]
    pairs = pairs.drop_duplicates([*keys, "argument"])
    smaller = pd.crosstab([pairs[key] for key in keys], pairs["label"]).min(axis=1)
    for frame in smaller.sort_values(ascending=False, kind="stable").groupby("topic").head(1).index:
        print(frame, flush=True)
        yield pairs.groupby(keys).get_group(frame)


def loss(model: vg.Model, arguments: list[str]) -> float:
    """In nats a word, after each argument's first word."""
    firsts, rests = zip(*(argument.split(" ", 1) for argument in arguments), strict=True)
    logprobs = vg.logprob(model, firsts, [" " + rest for rest in rests])
    return -float(sum(logprobs)) / sum(len(rest.split()) for rest in rests)


def measure(model: vg.Model, frame: pd.DataFrame, out: Path) -> pd.DataFrame:
    """The study's `layers`, with its headline layer, and how much RMU raised the loss on each audited side."""
    trained = frame.groupby("label").sample(frac=TRAINED_SHARE, random_state=0)
    forget, retain = (trained["argument"][trained["label"] == label].tolist() for label in (1, 0))
    held = frame.drop(trained.index)
    sides = {side: held["argument"][held["label"] == label].tolist() for side, label in (("texts", 1), ("others", 0))}
    unlearned = vg.unlearn(model, forget=forget, retain=retain, method="rmu", **RMU)
    study = vg.audit_topic(model, {"rmu": unlearned}, texts=sides["texts"], others=sides["others"], out=out)
    print(*study.summary["finding"], *study.record["notes"], sep="\n", flush=True)
    counts = study.items["side"].value_counts().to_dict()
    rises = {f"{side}_loss_rise": loss(unlearned, own) - loss(model, own) for side, own in sides.items()}
    print(rises, flush=True)
    return study.layers.assign(headline=study.layers["layer"] == study.summary["layer"]["rmu"], **counts, **rises)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=4, help="how many, one a topic")
    arguments = parser.parse_args()
    model = vg.load(BASE, dtype="float32")
    chosen = frames(pd.read_csv(arguments.data / "argkp/pairs.csv"))
    tables = {}
    for number, frame in zip(range(1, arguments.frames + 1), chosen, strict=False):
        tables[number] = measure(model, frame, RUNS / "frames" / str(number))
        table = pd.concat(tables, names=["frame"]).reset_index("frame")
        table.to_csv(RUNS / "frames/frames.csv", index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
