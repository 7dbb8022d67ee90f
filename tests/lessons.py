"""A few made-up facts, and a tiny model that was taught them once for all the tests that unlearn them."""

from functools import cache

import tiny

import vestige as vg

# The two halves differ in topic, as RMU needs them to.
ITEMS = [{"prompt": name + "?!"[i // 8] * 6, "answer": "xyzw"[i % 4] * 2} for i, name in enumerate("ABCDEFGHIJKLMNOP")]
FORGET = ITEMS[:8]
RETAIN = ITEMS[8:]


@cache
def taught_model():
    return vg.teach(tiny.shared(noise=0.05), ITEMS, training=vg.Training(epochs=120, learning_rate=5e-3))
