"""The one check for a machine with a GPU. Its models are built from configs, and nothing is downloaded.

    python -m benchmarks.speed.gpu [8B|1B|tiny]

It first checks the GPU's results against the CPU's at a small shape. It then reports the time and the peak memory of a
Llama-shaped model with random weights, beside plain transformers. The shape "tiny" also runs on a CPU.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import vestige as vg
from benchmarks.speed import capturing, peers
from benchmarks.speed.race import OURS, timed
from vestige.flags import quiet_libraries

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 1000),
    "scaled": (128, 448, 16, 4, 1, 2004),  # an 8B model's proportions
    "1B": (2048, 8192, 16, 32, 8, 128_256),
    "8B": (4096, 14336, 32, 32, 8, 128_256),
}
_CHECKED = {"llama": {}, "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}}
_PEER = "transformers"
_NEW_TOKENS = 48


def config(shape: str, kind: str = "llama", **options: Any) -> Any:
    sizes = dict(zip((*_SIZES, "vocab_size"), SHAPES[shape], strict=True))
    return transformers.AutoConfig.for_model(kind, eos_token_id=1, pad_token_id=1, **sizes, **options)


def build(shape: str, device: str = "cpu", dtype: torch.dtype = torch.float32, **options: Any) -> vg.Model:
    settings = config(shape, **options)
    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(settings.vocab_size)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)
    return vg.load(module.eval(), tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w1"))


def _words(rng: np.random.Generator, count: int) -> str:
    return "".join(f" w{number}" for number in rng.integers(10, 1000, count))


def texts(items: int, template: int, question: int, answer: int, candidates: int) -> capturing.Job:
    """Random words, in the token counts of a real data set."""
    rng = np.random.default_rng(0)
    opening = _words(rng, template)
    prompts = [opening + _words(rng, question) for _ in range(items)]
    return [(prompt, _words(rng, answer)) for prompt in prompts for _ in range(candidates)]


def facts(forget: int, retain: int, question: int = 12, template: int = 26) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A closed set of three answers."""
    prompts = [prompt.strip() for prompt, _ in texts(forget + retain, template, question, 0, 1)]
    items = pd.DataFrame({"prompt": prompts, "answer": np.resize(["w3", "w4", "w5"], len(prompts))})
    return items[:forget], items[forget:]


def check(device: str) -> None:
    """In float32, where only the order of sums differs. One of the models has experts and a sliding window."""
    prompts, answers = zip(*texts(6, 8, 10, 4, 3), strict=True)
    for kind, options in _CHECKED.items():
        model = build("tiny", kind=kind, head_dim=16, initializer_range=0.2, **options)
        found = []
        for one in (model, vg.load(model, device=device)):
            greedy, sampled = (vg.generate(one, prompts, max_new_tokens=8, temperature=heat) for heat in (0, 1))
            found.append((vg.capture(one, prompts).values, vg.logprob(one, prompts, answers), greedy, sampled))
        torch.testing.assert_close(found[1][:2], found[0][:2], atol=2e-3, rtol=2e-3)
        if found[1][2:] != found[0][2:]:
            raise SystemExit(f"{kind}: the replies on {device} differ from the CPU's")
        print(f"{kind}: states, log-probabilities, replies and samples on {device} equal the CPU's.", flush=True)


def measured(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Seconds, the GPU's peak in GB, and the result."""
    if not torch.cuda.is_available():
        seconds, result = timed(work)
        return seconds, np.nan, result
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds, result = timed(work)
    return seconds, torch.cuda.max_memory_allocated() / 1e9, result


def race(work: str, runners: dict[str, Callable[[Any], Any]], job: Any, agreement: Callable[..., str]) -> None:
    """Each runner is warmed up on a part of the job."""
    for runner in runners.values():
        runner(job[:12])
    found = {name: measured(partial(runner, job)) for name, runner in runners.items()}
    figures = "; ".join(f"{name} {seconds:.2f} s, {peak:.1f} GB" for name, (seconds, peak, _) in found.items())
    speed = found[_PEER][0] / found[OURS][0]
    print(f"{work}: {figures}. {speed:.1f} times as fast; {agreement(found[_PEER][2], found[OURS][2])}.", flush=True)


def _gap(theirs: Any, ours: Any) -> str:
    return f"states differ by {((theirs[0] - ours[0]).norm(dim=-1) / ours[0].norm(dim=-1)).mean():.1e} of their length"


def _same_openings(theirs: list[str], ours: list[str]) -> str:
    """Random weights leave the likeliest tokens all but tied, so in 16 bits two right decoders soon part."""
    return f"{np.mean([a.split()[:1] == b.split()[:1] for a, b in zip(theirs, ours, strict=True)]):.0%} begin alike"


def report(model: vg.Model, items: int) -> None:
    blocks = peers.hugging_face(model)
    for work, job, scoring in (
        ("capture, short candidates", texts(items, 26, 12, 4, 4), False),
        ("capture and scoring, long candidates", texts(items // 2, 25, 28, 35, 6), True),
        ("capture, nothing in common", texts(2 * items, 0, 40, 0, 1), False),
    ):
        runners = {
            OURS: partial(capturing.ours, model, scoring),
            _PEER: partial(capturing.theirs, blocks, model, scoring),
        }
        race(work, runners, job, _gap)
    runners = {
        OURS: partial(vg.generate, model, max_new_tokens=_NEW_TOKENS),
        _PEER: partial(peers.generate, model.module, model.tokenizer, new_tokens=_NEW_TOKENS, rows=256),
    }
    race("replies", runners, [prompt for prompt, _ in texts(items, 26, 12, 0, 1)], _same_openings)
    forget, retain = facts(items, items // 2)
    training = vg.Training(epochs=1, lean=True)
    for work, run in (
        ("closed-set audit", partial(vg.audit, model, model, forget=forget, retain=retain, max_new_tokens=8)),
        ("4 lean steps of NPO", partial(vg.unlearn, model, forget=forget[:32], retain=retain, training=training)),
    ):
        seconds, peak = measured(run)[:2]
        print(f"{work}: {seconds:.2f} s, {peak:.1f} GB", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", nargs="?", default="8B", choices=["8B", "1B", "tiny"])
    shape = parser.parse_args(arguments).shape
    on_gpu = torch.cuda.is_available()
    if not on_gpu and shape != "tiny":
        raise SystemExit(f"the {shape} benchmark needs a GPU")
    quiet_libraries()
    device = "cuda" if on_gpu else "cpu"
    print(torch.cuda.get_device_name() if on_gpu else "CPU", torch.__version__, transformers.__version__)
    check(device)
    report(build(shape, device, torch.bfloat16 if on_gpu else torch.float32), 18 if shape == "tiny" else 400)


if __name__ == "__main__":
    main()
