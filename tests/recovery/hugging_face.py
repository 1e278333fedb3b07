"""Train with Hugging Face's Trainer as it comes, and write the result on the last line, whenever `train` returns."""

import json
import os
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

STEPS = 500
checkpoints = Path(os.environ["TORCHX_CHECKPOINT_DIR"])
# Each of the first two jobs is too slow to reach the last step.
pause = 0.5 if len(list(checkpoints.glob("checkpoint-*"))) < 2 else 0


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(pause)
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}


arguments = TrainingArguments(
    checkpoints, max_steps=STEPS, save_strategy="no", enable_jit_checkpoint=True, use_cpu=True, disable_tqdm=True
)
points = [{"x": torch.tensor([x / 64]), "labels": torch.tensor([x / 32])} for x in range(64)]
trainer = Trainer(Line(1, 1), arguments, train_dataset=points)
latest = get_last_checkpoint(checkpoints)
print(f"Starting from {latest}")
trainer.train(resume_from_checkpoint=latest)
Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps({"step": trainer.state.global_step}))
