"""What `bench.gpu` measures of whole loaders: their rates alone, on fewer cores, and feeding a model."""

import contextlib
import functools
import itertools
import os
import time
from pathlib import Path

import torch
from torchvision import models
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import dalivision

from . import peers
from .table import verify
from .workloads import CROP, NORM
from .workloads import PIL as CLASSIC

_ENDLESS = 10**9  # samples


def torchvision_loader(root, batch, device, cores):
    dataset = ImageFolder(root, v1.Compose(CLASSIC))
    options = {"num_workers": cores, "pin_memory": device != "cpu"}
    return torch.utils.data.DataLoader(dataset, batch, sampler=_endless(dataset), **options)


def lazy_loader(root, batch, device, cores, decoder="exact"):
    """The same dataset in our loader. Its first batch is checked against torch's."""
    dataset = ImageFolder(root, v1.Compose(CLASSIC))
    ours = functools.partial(dalivision.DataLoader, lazy=True, device=device, decoder=decoder)
    first_batches = [
        lambda _, make=make: next(iter(make(dataset, 8, num_workers=1)))[0]
        for make in (ours, torch.utils.data.DataLoader)
    ]
    verify("the lazy loader", *first_batches, None, is_loose=decoder == "nvjpeg")
    return ours(dataset, batch, sampler=_endless(dataset), num_workers=cores)


def transforming_loader(root, batch, device, cores, decoder="exact"):
    dataset = ImageFolder(root, loader=Path)
    options = {"device": device, "decoder": decoder, "num_threads": cores}
    transform = dalivision.Compose([dalivision.Decode(), *CROP, *NORM], **options)
    return dalivision.DataLoader(dataset, batch, sampler=_endless(dataset), transform=transform)


def dali_loader(root, batch, device, cores):
    return itertools.chain.from_iterable(itertools.repeat(peers.dali_loader(root, batch, device, cores)))


def no_loader(root, batch, device, cores):
    images = torch.randn(batch, 3, 224, 224, device=device)
    return itertools.repeat((images, torch.zeros(batch, dtype=torch.long, device=device)))


def _endless(dataset):
    return torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=_ENDLESS)


def _on_the_cpu(make):
    return lambda root, batch, device, cores: make(root, batch, "cpu", cores)


LOADERS = {
    "torchvision": torchvision_loader,
    "lazy=True": lazy_loader,
    "lazy=True, nvJPEG": functools.partial(lazy_loader, decoder="nvjpeg"),
    "lazy=True, on the CPU": _on_the_cpu(lazy_loader),
    "transform=": transforming_loader,
    "transform=, nvJPEG": functools.partial(transforming_loader, decoder="nvjpeg"),
    "transform=, on the CPU": _on_the_cpu(transforming_loader),
    "DALI by hand": dali_loader,
    "no loading": no_loader,
}


def images_per_second(name, root, cores, trains, args):
    """Returns a loader's steady rate on so many cores, with each batch moved to the device or trained on."""
    step = _training_step(args.device, args.batch) if trains else lambda images, labels: None
    with _only_cores(cores):
        batches = iter(LOADERS[name](root, args.batch, args.device, cores))

        def take_a_round():
            """Workers finish their batches together, so a round has one from each."""
            for batch in itertools.islice(batches, max(cores, 2)):
                step(*(each.to(args.device, non_blocking=True) for each in batch))

        seconds = seconds_per_call(take_a_round, args.seconds)
    return max(cores, 2) * args.batch / seconds


def seconds_per_call(call, seconds):
    """Returns the mean time of `call` over about `seconds`, GPU work included, after two calls to warm up."""
    call(), call()
    _synchronize()
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        call()
        count += 1
    _synchronize()
    return (time.perf_counter() - start) / count


def _synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@functools.cache
def _training_step(device, batch):
    """Returns a warmed-up step of ResNet-18, in mixed precision on a GPU."""
    torch.backends.cudnn.benchmark = True
    model = models.resnet18().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(images, labels):
        with torch.autocast(torch.device(device).type, enabled=device != "cpu"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels.view(-1).long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(*next(no_loader(None, batch, device, 1)))
    return step


@contextlib.contextmanager
def _only_cores(count):
    """Confines this process's threads, and the workers that it starts, to so many of its cores."""

    def confine(cores, threads):
        torch.set_num_threads(threads)
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    cores, threads = sorted(os.sched_getaffinity(0)), torch.get_num_threads()
    confine(cores[:count], count)
    try:
        yield
    finally:
        confine(cores, threads)
