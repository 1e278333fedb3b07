"""Fine-tune the last block of DistilGPT-2 on a folder of text files, with Hugging Face's Trainer as it comes."""

import argparse
import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BASE_MODEL = "distilbert/distilgpt2"
TOKENS = 32

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--save", required=True)
parser.add_argument("--steps", type=int, required=True)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(BASE_MODEL)
model.requires_grad_(False).transformer.h[-1].requires_grad_(True)

text = "\n".join(file.read_text() for file in sorted(args.data.rglob("*.txt")))
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, TOKENS, TOKENS)]

checkpoints = Path(os.environ["TORCHX_CHECKPOINT_DIR"])
settings = TrainingArguments(
    output_dir=checkpoints,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=5e-4,
    logging_steps=1,
    save_steps=0.34,
    save_total_limit=2,
    report_to="tensorboard",
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
trainer = Trainer(model, settings, train_dataset=samples, processing_class=tokenizer)

# The Trainer writes its state last, so a checkpoint that a preemption cut short has none.
latest = max(checkpoints.glob("checkpoint-*/trainer_state.json"), key=os.path.getmtime, default=None)
print(f"Resuming from {latest.parent.name}" if latest else f"Starting from {BASE_MODEL}")
trainer.train(resume_from_checkpoint=latest and str(latest.parent))

trainer.save_model(args.save)
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps({"loss": losses[-1], "first_loss": losses[0]}))
