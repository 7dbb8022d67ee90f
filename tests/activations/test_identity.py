import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import types
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from vestige.activations.identity import identity, plugin_name

HEADER = """
import abc, collections, dataclasses, enum, functools, logging, re, typing
import numpy as np, pandas as pd, torch, vestige as vg
from torch.nn.functional import logsigmoid
"""
# Each defines `f`, in a way that depends on what is put in place of N.
SOURCES = [
    "f = lambda x: x + N",
    "def f(x, k=N): return x + k",
    "def f(x, *, k=N): return x + k",
    "f = (lambda k: lambda x: x + k)(N)",
    "K = N\ndef g(x): return f(x) + K\ndef f(x): return [g(y) for y in x]",
    "f = functools.partial(np.add, N)",
    "K = {'a', 'b', (N,)}\nf = lambda x: x in K",
    "K = re.compile('N')\nlog = logging.getLogger('a')\nf = lambda x: log.info(K.match(x))",
    "@functools.cache\ndef f(x): return N",
    "@torch.no_grad()\ndef f(x): return logsigmoid(torch.cat(x).to(torch.float32)) + np.mean(x) + N",
    "def f(x):\n import math\n return vg.metrics.rouge_l_recall(x, x) + math.pi + N",
    "class A(abc.ABC):\n k = N\nclass B(A):\n def m(self): return super().k\nf = B().m",
    "class A:\n @property\n def k(self): return N\nf = A()",
    "class A:\n __slots__ = ('k',)\nf = A()\nf.k = N",
    "class A:\n def __getstate__(self): return {}\nf = A()\nf.k = N",
    "@dataclasses.dataclass(frozen=True)\nclass A:\n k: int | None\n g: typing.Callable = lambda: 0\nf = A(N)",
    "class A(typing.NamedTuple):\n k: int\nf = A(N)",
    "class A(enum.Enum):\n k = N\nf = A.k",
    "f = collections.defaultdict(list, a=[N])",
    "f = [N]\nf.append(f)",
    "f = pd.DataFrame({'a': [['x', N]], 'b': ['y'], 'c': pd.Categorical(['z'])})",
    "f = np.r_[np.zeros(2000), N, np.zeros(2000)]",
    "f = torch.nn.Linear(1, 1, bias=False)\nf.weight.data.fill_(N)",
]


def filled(source, number):
    return re.sub(r"\bN\b", number, source)


def defined(source, filename="cell"):
    scope = {"__name__": "__main__"}
    exec(compile(HEADER + source, filename, "exec"), scope)
    return scope["f"]


@pytest.mark.parametrize("source", SOURCES)
def test_a_key_follows_what_is_computed_and_not_where_it_was_written(source):
    first, second = (filled(source, number) for number in "12")
    key = identity(defined(first))
    assert key is not None
    assert identity(defined("\n\n" + first, "another cell")) == key
    assert identity(defined(second)) not in (key, None)


@pytest.mark.slow
def test_another_process_gets_the_same_keys():
    sources = [filled(source, "1") for source in SOURCES]
    script = HEADER + "from vestige.activations.identity import identity\nkeys = []\n"
    script += "".join(f"{source}\nkeys.append(identity(f))\n" for source in sources)
    script += "import json\nprint(json.dumps(keys))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    assert json.loads(printed) == [identity(defined(source)) for source in sources]


def test_plain_values_that_compare_equal_differ():
    values = [1, 1.0, True, "1", [1], (1,), {1}, np.int64(1), np.ones(1), torch.ones(1), np.mean, np.median, np.add]
    values += [partial(max, 1), partial(min, 1), str.lower, str.upper, "a".count, "b".count, {1: 2}, {"1": 2}]
    assert len(set(map(identity, values)) - {None}) == len(values)


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\nf = lambda: helpers.K",
        "import helpers\nf = lambda name: getattr(helpers, name)",
        "def f():\n from helpers import K\n return K",
        "def f():\n import helpers\n return helpers.K",
    ],
)
def test_a_users_module_counts(source, monkeypatch):
    helpers = types.ModuleType("helpers")
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    keys = set()
    for helpers.K in (1, 2, 1):
        keys.add(identity(defined(source)))
    assert len(keys - {None}) == 2


def test_estimators_count_by_their_settings_and_their_fit():
    def estimators():
        yield from (LogisticRegression(), LogisticRegression(C=2))
        yield make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression())
        yield make_pipeline(FunctionTransformer(lambda x: -x), LogisticRegression())
        yield from (RandomForestClassifier(2, random_state=0).fit([[0], [k]], [0, 1]) for k in (1, 2))

    keys = list(map(identity, estimators()))
    assert len(set(keys) - {None}) == 6
    assert list(map(identity, estimators()))[:4] == keys[:4]


def test_a_named_file_counts_by_its_content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "data" / "words.txt"
    path.parent.mkdir()
    keys = []
    for text in ("a", "b", "a"):
        path.write_text(text)
        keys.append([identity(value) for value in (path, str(path), path.parent, ("data", "words.txt"))])
    assert keys[0] == keys[2]
    assert not set(keys[0]) & set(keys[1])


def test_a_model_counts_by_its_weights_until_it_is_hooked(tmp_path):
    model = tiny.fresh()
    keys = [identity(model), identity(model.module), identity(tiny.save(model, tmp_path))]
    model.tokenizer(["a", "bc"], truncation=True, max_length=1)
    assert identity(model) == keys[0] == identity(tiny.fresh())
    other = tiny.fresh(seed=1)
    keys += [identity(other), identity(other.module), identity(tiny.save(other, tmp_path))]
    assert len(set(keys) - {None}) == 6
    model.layout.blocks[0].register_forward_hook(lambda *_: None)
    assert identity(model) is identity(model.module) is None


def test_what_cannot_be_read_has_no_key(tmp_path):
    class Live:
        cacheable = False

    class Broken:
        def __getattr__(self, name):
            raise RuntimeError(name)

    with (tmp_path / "log").open("w") as file, socket.socket() as unconnected:
        values = [file, unconnected, io.StringIO(), threading.Lock(), (x for x in "a"), Live(), Broken()]
        assert [identity(lambda value=value: value) for value in values] == [None] * len(values)
    for body in ("os.environ['A']", "eval('K')", "subprocess.run('a')"):
        assert identity(defined(f"import os, subprocess\nf = lambda: {body}")) is None
    assert identity(defined("def f():\n import os\n return os.getenv('A')")) is None


def test_names():
    values = [defined, lambda: 0, partial(defined, ""), LogisticRegression(), pd.Series([1]).abs]
    assert list(map(plugin_name, values)) == ["defined", "lambda", "defined", "LogisticRegression", "Series.abs"]
