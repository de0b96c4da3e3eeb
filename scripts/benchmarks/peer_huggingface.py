"""Fine-tuning as the Hugging Face guides have it: `lora [no-checkpointing]` with TRL, or `classifier` with Trainer."""

import sys

import datasets
import transformers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
USUAL = {"output_dir": "out/peer", "eval_strategy": "epoch", "report_to": "none", "use_cpu": True}


def load(kind, suffix, *splits):
    return datasets.load_dataset(
        kind, data_files={split: f"{split}.{suffix}" for split in splits}, cache_dir="out/data"
    )


def lora(*flags):
    import peft
    import trl

    def as_turns(row):
        return {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }

    data = load("json", "jsonl", "train", "val").map(as_turns, remove_columns=["question", "answer"])
    checkpointing = {"gradient_checkpointing": False} if "no-checkpointing" in flags else {}
    trainer = trl.SFTTrainer(
        CHAT_MODEL,
        trl.SFTConfig(learning_rate=2e-4, num_train_epochs=1, **checkpointing, **USUAL),
        train_dataset=data["train"],
        eval_dataset=data["val"],
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    print("\nloss", next(row["eval_loss"] for row in reversed(trainer.state.log_history) if "eval_loss" in row))


def classifier():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    data = load("csv", "csv", "train", "val", "test")
    data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=256), batched=True)
    settings = {"learning_rate": 1e-4, "num_train_epochs": 2, "warmup_steps": 0.1, "per_device_train_batch_size": 16}
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL, num_labels=2),
        transformers.TrainingArguments(**settings, **USUAL),
        train_dataset=data["train"],
        eval_dataset=data["val"],
        processing_class=tokenizer,
    )
    trainer.train()
    tested = trainer.predict(data["test"])
    print("\naccuracy", (tested.predictions.argmax(1) == tested.label_ids).mean())


if __name__ == "__main__":
    {"lora": lora, "classifier": classifier}[sys.argv[1]](*sys.argv[2:])
