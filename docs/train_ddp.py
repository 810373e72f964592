"""Trains a small model on a folder of images, with each rank on its own device.

torchrun --nproc-per-node=2 docs/train_ddp.py FOLDER
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import dalivision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="holds a folder of images for each class")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--workers", type=int, default=2)
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
if has_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu else "gloo")
torch.manual_seed(dist.get_rank())  # with one seed, all ranks would draw the same crops

transform = v2.Compose(
    [
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
dataset = ImageFolder(args.folder, transform)
sampler = DistributedSampler(dataset)
loader = dalivision.DataLoader(
    dataset, args.batch_size, sampler=sampler, num_workers=args.workers, lazy=True, device=device
)

layers = [
    nn.Conv2d(3, 32, 8, 8),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, len(dataset.classes)),
]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.AdamW(model.parameters())

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}")

dist.destroy_process_group()
