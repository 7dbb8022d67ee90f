"""Capture, score, generate and sweep on a GPU, with random Llama-shaped models. Nothing is downloaded.

    python -m benchmarks.speed.gpu [1B] [8B]

The peer is a plain Hugging Face loop. The shape "tiny" also runs on a CPU, to try the script.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import vestige as vg
from benchmarks.speed import capturing, peers
from benchmarks.speed.race import line, timed

_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"tiny": (64, 128, 2, 4, 2), "1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}
_VOCABULARY = 128_256


def config(shape: str, **options: Any) -> Any:
    sizes = dict(zip(_NAMES, SHAPES[shape], strict=True))
    return transformers.LlamaConfig(vocab_size=1000 if shape == "tiny" else _VOCABULARY, **sizes, **options)


def build(shape: str) -> vg.Model:
    on_gpu = torch.cuda.is_available()
    size = config(shape).vocab_size
    if not on_gpu and shape != "tiny":
        raise SystemExit(f"the {shape} benchmark needs a GPU")
    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        module = transformers.AutoModelForCausalLM.from_config(
            config(shape), dtype=torch.bfloat16 if on_gpu else torch.float32
        )
    return vg.load(module.eval(), tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=core))


def texts(model: vg.Model, items: int, template: int, question: int, answer: int, candidates: int) -> capturing.Job:
    """Random words, in the token counts of a real data set."""
    rng = np.random.default_rng(0)

    def words(count: int) -> str:
        return "".join(f" w{number}" for number in rng.integers(3, model.config.vocab_size, count))

    opening = words(template)
    return [(prompt, words(answer)) for _ in range(items) for prompt in [opening + words(question)] * candidates]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["1B", "8B"], metavar="|".join(SHAPES))
    for shape in parser.parse_args(arguments).shapes:
        model = build(shape)
        items = 20 if shape == "tiny" else 500
        print(shape, torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", model.module.dtype)
        others = {"Hugging Face": peers.hugging_face(model)}
        for work, job, scoring, target in (
            ("capture, short candidates", texts(model, items, 26, 12, 4, 4), False, 5.0),
            ("capture and scoring, long candidates", texts(model, items // 2, 25, 28, 35, 6), True, 2.2),
            ("capture, nothing in common", texts(model, 4 * items, 0, 40, 0, 1), False, 1.0),
        ):
            print(line(capturing.race(work, model, others, job, scoring, target)), flush=True)
        prompts = [prompt for prompt, _ in job]
        acts = vg.capture(model, prompts)
        labels = np.arange(len(prompts)) % 2
        print(f"generate: {timed(partial(vg.generate, model, prompts, max_new_tokens=32))[0]:.2f} s")
        for probe, permutations in (("ridge", 200), ("logistic", 9)):
            seconds = timed(partial(vg.sweep, acts, labels, probe=probe, permutations=permutations))[0]
            print(f"{probe} sweep, {permutations} permutations: {seconds:.2f} s")
        del model, others


if __name__ == "__main__":
    main()
