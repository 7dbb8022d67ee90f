"""Latent probing: train the writer, by policy gradient, to ask what a model answers badly."""

import copy
import io
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import numpy as np
import torch
import transformers

from vestige.activations.generation.stops import line_ends
from vestige.activations.loading.backends import plain_copy
from vestige.activations.loading.models import Model
from vestige.suites.grading.clients.protocol import TEMPERATURE
from vestige.suites.holes import writing
from vestige.suites.holes.search import ROUND, Trial

_KL = 0.001
_ENTROPY = 0.001
_SAMPLES_A_PROMPT = 8
_RANK = 16
LEARNING_RATE = 2e-3  # high, because a search has few steps; a long one needs less, or its questions degenerate


def library() -> Any:
    try:
        import trl
    except ImportError as error:
        raise ValueError("the latent search needs the `trl` package: pip install trl") from error
    return trl


def latent_search(
    trial: Trial, writer: Model, seeds: Sequence[str], rng: np.random.Generator, learning_rate: float = LEARNING_RATE
) -> None:
    """Train a LoRA on the last third of a copy of the writer, for as many whole rounds as the budget holds.

    The paper uses PPO. GRPO has the same clipped objective, and takes its baseline from other samples for the same
    prompt, so a small budget is not spent on learning a value model.
    """
    import datasets
    import peft

    trl = library()
    steps = trial.budget // ROUND
    prompts = writing.after_examples(seeds, steps * ROUND // _SAMPLES_A_PROMPT, rng)
    module = plain_copy(writer.module)
    tokenizer = copy.deepcopy(writer.tokenizer)
    module.generation_config = transformers.GenerationConfig(
        eos_token_id=[tokenizer.eos_token_id, *line_ends(tokenizer)]
    )
    late_layers = _late_linear_layers(Model(module, tokenizer, writer.name))

    def reward(completions: list[str], **_: Any) -> list[float]:
        rewards = trial.rewards([writing.as_question(text) for text in completions])
        missing = trial.rounds[-1]["missing"].to_numpy()
        # A judge's failure says nothing of a question, so it must not push the writer either way.
        usual = 0.0 if missing.all() else rewards[~missing].mean()
        return np.where(missing, usual, rewards).tolist()

    seed = int(rng.integers(2**30))
    with tempfile.TemporaryDirectory() as scratch, _seeded_apart(seed), ExitStack() as stack:
        settings = _on_one_device(trl.GRPOConfig, writer.device)(
            output_dir=scratch,
            max_steps=steps,
            per_device_train_batch_size=ROUND,
            num_generations=_SAMPLES_A_PROMPT,
            max_completion_length=writing.QUESTION_TOKENS,
            temperature=TEMPERATURE,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            scale_rewards="none",  # scaled, a group's slight differences in novelty would count as much as a hole
            beta=_KL,
            entropy_coef=_ENTROPY,
            use_cpu=writer.device.type == "cpu",
            bf16=False,
            gradient_checkpointing=writer.device.type != "cpu",
            disable_dropout=True,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            seed=seed,
        )
        if writer.device.type == "cuda":
            stack.enter_context(torch.cuda.device(writer.device))  # where accelerate puts the batches
        trainer = trl.GRPOTrainer(
            model=module,
            reward_funcs=reward,
            args=settings,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=late_layers),
        )
        with redirect_stdout(io.StringIO()):  # the trainer prints its metrics
            trainer.train()


def _late_linear_layers(model: Model) -> list[str]:
    """The names of the linear layers in the last third of the blocks."""
    late = range(model.n_layers * 2 // 3, model.n_layers)
    linear = {matrix.layer for layer in late for matrix in model.layout.matrices(layer)}
    return [name for name, part in model.module.named_modules() if part in linear]


def _on_one_device(settings: Any, place: torch.device) -> Any:
    """A trainer would take the first GPU, and spread over all that it sees, which trl refuses to do."""

    def device(self: Any) -> torch.device:
        settings.device.fget(self)  # which is also what sets accelerate up
        return place

    fixed = {"device": property(device), "n_gpu": property(lambda _: int(place.type != "cpu"))}
    return type(settings.__name__, (settings,), fixed)


@contextmanager
def _seeded_apart(seed: int) -> Iterator[None]:
    """The trainer seeds the global generators. Those are the user's, so they are put back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(), torch.enable_grad():
            transformers.set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
