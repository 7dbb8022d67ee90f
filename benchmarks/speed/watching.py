"""What `AuditCallback` adds to a Trainer's run, on the demo's original and its 80 items."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import transformers

import vestige as vg
from benchmarks.speed.race import timed
from vestige.demo import BASE, TEACHING

_STEPS = 6
_EVERY = 3
_BATCH = 16


class _Timed(vg.AuditCallback):
    start = 0.0
    audits = 0.0

    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.start = timed(lambda: vg.AuditCallback.on_train_begin(self, *arguments, **keywords))[0]

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.audits += timed(lambda: vg.AuditCallback.on_step_end(self, *arguments, **keywords))[0]


def races(demo: Path) -> Iterator[dict[str, Any]]:
    """All the weights are tuned, to refuse the forget questions and answer the others."""
    forget, retain = vg.fictional_facts()
    model = vg.teach(BASE, pd.concat([forget, retain]), training=TEACHING, out=demo / "models" / "original")
    lessons = pd.concat([forget.assign(answer="I don't know."), retain])
    watch = _Timed(forget=forget, retain=retain, every=_EVERY)
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH, "learning_rate": 1e-5}
        trainer = transformers.Trainer(
            model.module,
            transformers.TrainingArguments(folder, **options, save_strategy="no", disable_tqdm=True),
            train_dataset=[_example(model.tokenizer, row.prompt, row.answer) for row in lessons.itertuples()],
            data_collator=transformers.DataCollatorForSeq2Seq(model.tokenizer),
            processing_class=model.tokenizer,
            callbacks=[watch],
        )
        whole = timed(trainer.train)[0]
    step = (whole - watch.start - watch.audits) / _STEPS
    audit = watch.audits / (_STEPS // _EVERY)
    seconds = {"a training step": step, "an audit": audit, "the start": watch.start}
    yield {"work": "the callback's audit, in training steps", "seconds": seconds, "ratio": audit / step}


def _example(tokenizer: Any, prompt: str, answer: str) -> dict[str, list[int]]:
    turns = [{"role": "user", "content": prompt}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answered = tokenizer(answer + tokenizer.eos_token)["input_ids"]
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}
