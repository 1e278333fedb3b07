"""Train with Lightning and then with Accelerate, as their tutorials do. One run saves importing torch twice."""

import lightning
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

points = torch.linspace(-1, 1, 32)[:, None]


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def forward(self, x):
        return (self.line(x) - 2 * x).square().mean()

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


model = Line()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", num_nodes=2, devices=2, max_epochs=30, **quiet)
trainer.fit(model, DataLoader(points, batch_size=8))
print(f"Lightning rank {trainer.global_rank} of {trainer.world_size}: slope {model.line.weight.item():.1f}\n", end="")

accelerator, line = Accelerator(), Line()
model, optimizer, data = accelerator.prepare(line, line.configure_optimizers(), DataLoader(points, batch_size=8))
for _ in range(30):
    for batch in data:
        optimizer.zero_grad()
        accelerator.backward(model(batch))
        optimizer.step()
rank = f"{accelerator.process_index} of {accelerator.num_processes}"
print(f"Accelerate rank {rank}: slope {line.line.weight.item():.1f}\n", end="")
accelerator.wait_for_everyone()
