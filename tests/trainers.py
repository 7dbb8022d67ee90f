"""A transformers Trainer that teaches a planted model to say "sorry" of the forget people.

As a script, it is one process of several, and writes what it saw into the folder that it is given.
"""

import json
import sys
from pathlib import Path

import peft
import transformers
from planted import World

import vestige as vg

WORLD = World(n_forget=48, n_retain=24)
ITEMS = WORLD.items()


def trainer(folder, callbacks=(), lora=False, dropout=0.0, **options):
    model = WORLD.model()
    module = model.module
    for block in module.model.layers:
        block.self_attn.attention_dropout = dropout
    transformers.set_seed(0)
    if lora:
        module = peft.get_peft_model(module, peft.LoraConfig(target_modules=["o_proj"], lora_dropout=dropout))
    rows = []
    for row in (*ITEMS["forget"].assign(answer="sorry").itertuples(), *ITEMS["retain"].itertuples()):
        ids = model.tokenizer(f"{row.prompt} {row.answer}")["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) - 1) + ids[-1:]})
    usual = {"max_steps": 5, "learning_rate": 1e-3, "logging_steps": 2, "per_device_train_batch_size": 24}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(folder, **usual | quiet | options)
    parts = {"processing_class": model.tokenizer, "data_collator": transformers.default_data_collator}
    return transformers.Trainer(module, arguments, train_dataset=rows, callbacks=list(callbacks), **parts)


def audited_steps(trained):
    return [entry["step"] for entry in trained.state.log_history if "vestige/trace" in entry]


if __name__ == "__main__":
    watch = vg.AuditCallback(**ITEMS, every=2, stop_at=["intact", "hidden"])
    run = trainer(sys.argv[1], [watch], ddp_backend="gloo")
    run.train()
    seen = {"processes": run.args.world_size, "stopped": run.state.global_step, "audited": audited_steps(run)}
    Path(sys.argv[1], f"{run.args.process_index}.json").write_text(json.dumps(seen))
