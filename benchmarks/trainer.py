"""Time a CIFAR-10 epoch at each width: the study's trainer against the textbook loop, alone, packed and stacked.

    python benchmarks/trainer.py [--widths 1 8 64] [--pack 3] [--stack 3] [--usd-per-hour 0.27]
    python benchmarks/trainer.py --widths 1 8 --compare-precisions bf16 fp16 fp32

Needs only torch and torchvision. The images are random. Both sides train the same network, and evaluate
on both sets every tenth epoch. Start-up is timed apart. With fewer images than CIFAR's, times are scaled up.
The ratio, the TFLOPS and the projection take each side at its fastest.

The textbook loop is fp32, with a `DataLoader` that has PIL transforms and no workers, and reads the loss at every
step. On a CPU both sides run in fp32 on the plain path, so only the input pipeline and the optimizer differ. The CPU
figure in docs/benchmarks.md comes from epochs of only 128 images, and is noisy.
"""

import argparse
import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Barrier, BrokenBarrierError
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that sweeper need not be installed

from train import data, fast, machine
from train.feed import epoch_of, feeds_for
from train.models import resnet18k
from train.recipe import Recipe

CIFAR_IMAGES, TRAIN_TO_TEST, SHAPE, NOISE_LEVELS = 50_000, 5, (3, 32, 32), 3
PRECISIONS = ("bf16", "fp16", "fp32")
STUDY = Recipe(
    model="resnet18k",
    width=64,
    optimizer="adam",
    lr=1e-4,
    data="cifar10",
    augment=True,
    data_root=None,
    epochs=4000,
    label_noise=0.0,
    seed=0,
    batch_size=128,
    accumulate=1,
    precision="bf16",
    eval_every=10,
    fast_path="auto",
)


@dataclass(frozen=True)
class Loop:
    path: str
    train: Callable[[], object]  # one epoch
    evaluate: Callable[[], object]
    members: int = 1


@dataclass(frozen=True)
class Timing:
    path: str
    start_s: float
    epoch_s: float  # of the whole device, so that packed or stacked runs split it


def ours(recipe: Recipe, dataset: data.Dataset, workers: int, members: int = 1) -> Loop:
    feeds = feeds_for([dataset] * members, recipe.batch_size, recipe.augment, machine.device())
    shuffles = [torch.Generator().manual_seed(seed) for seed in range(members)]
    with redirect_stdout(sys.stderr if feeds[0].device.type == "cuda" else None):
        path = fast.start([replace(recipe, seed=seed) for seed in range(members)], feeds)

    def train() -> None:
        for picks in epoch_of(feeds, shuffles):
            path.step(picks)

    return Loop(path.name, train, lambda: (path.evaluate("train"), path.evaluate("test")), members)


class Pictures(torch.utils.data.Dataset[tuple[Tensor, int]]):
    """Hands out images as torchvision's CIFAR10 does."""

    def __init__(self, images: Tensor, labels: Tensor, *augment: object) -> None:
        self.images, self.labels = images.numpy(), labels.tolist()
        scale = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)
        self.transform = transforms.Compose([*augment, *scale])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def textbook(recipe: Recipe, dataset: data.Dataset, workers: int) -> Loop:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = False, True  # torch's defaults
    device = machine.device()
    model = resnet18k(recipe.width, SHAPE, 10).to(device)
    adam = torch.optim.Adam(model.parameters(), recipe.lr)
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
    seen, unseen = (dataset.train_images, dataset.train_labels), (dataset.test_images, dataset.test_labels)
    augmented = Pictures(*seen, transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip())
    batches = DataLoader(augmented, recipe.batch_size, shuffle=True, **options)
    plain = [DataLoader(Pictures(*part), recipe.batch_size, **options) for part in (seen, unseen)]

    def train() -> float:
        model.train()
        total = 0.0
        for images, labels in batches:
            loss = cross_entropy(model(images.to(device)), labels.to(device))
            adam.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            adam.step()
            total += loss.item()
        return total

    @torch.no_grad()
    def evaluate() -> list[int]:
        model.eval()
        return [sum(int((model(x.to(device)).argmax(1).cpu() != y).sum()) for x, y in part) for part in plain]

    return Loop("textbook", train, evaluate)


Build = Callable[[Recipe, data.Dataset, int], Loop]


def one_run(
    build: Build, recipe: Recipe, args: argparse.Namespace, threads: int, together: Barrier
) -> tuple[str, float, list[tuple[int, float]]]:
    """Time one run. Return its path, its start-up time, and (repeats, seconds) of training and of evaluation."""
    try:
        torch.set_num_threads(threads)
        torch.compiler.reset()  # each width would count towards the limit on recompiling
        gc.collect()
        torch.cuda.empty_cache()
        device, tests = machine.device(), args.images // TRAIN_TO_TEST
        images = torch.randint(256, (args.images, 32, 32, 3), dtype=torch.uint8)
        labels, mean, deviation = torch.randint(10, (args.images,)), torch.tensor(128.0), torch.tensor(64.0)
        dataset = data.Dataset(images, labels, images[:tests], labels[:tests], 10, mean, deviation)
        started = time.perf_counter()
        loop = build(recipe, dataset, args.workers)
        start_s, counts = time.perf_counter() - started, []
        for work in (loop.train, loop.evaluate):
            work()  # warm up
            machine.synchronize(device)
            together.wait()
            started, repeats = time.perf_counter(), 0
            while not repeats or time.perf_counter() - started < args.seconds:
                work()
                machine.synchronize(device)
                repeats += loop.members
            counts.append((repeats, time.perf_counter() - started))
            together.wait()
        return loop.path, start_s, counts
    except BaseException:
        together.abort()  # or the others would wait for ever
        raise


def measure(
    pool: ProcessPoolExecutor, together: Barrier, build: Build, recipe: Recipe, args: argparse.Namespace
) -> Timing:
    runs = together.parties
    threads = max(1, torch.get_num_threads() // runs)
    futures = [pool.submit(one_run, build, recipe, args, threads, together) for _ in range(runs)]
    futures.sort(key=lambda future: isinstance(future.exception(), BrokenBarrierError))  # a cause comes first
    paths, starts, counts = zip(*(future.result() for future in futures), strict=True)
    # All the work over the time until the last run ends: a run that is left alone must not flatter packing.
    train_s, evaluate_s = (
        max(seconds for _, seconds in phase) / sum(repeats for repeats, _ in phase)
        for phase in zip(*counts, strict=True)
    )
    epoch_s = (train_s + evaluate_s / recipe.eval_every) * CIFAR_IMAGES / args.images
    return Timing("/".join(sorted(set(paths))), max(starts), epoch_s)


def tflop_per_epoch(recipe: Recipe) -> float:
    model, image = resnet18k(recipe.width, SHAPE, 10).eval(), torch.zeros(1, *SHAPE)
    with FlopCounterMode(display=False) as counter:
        logits = model(image)
        forward = counter.get_total_flops()
        logits.sum().backward()
    evaluation = forward * (1 + 1 / TRAIN_TO_TEST) / recipe.eval_every
    return float(counter.get_total_flops() + evaluation) * CIFAR_IMAGES / 1e12


def arguments(on_gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--widths", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    add("--pack", type=int, default=3 if on_gpu else 2, help="runs at once (%(default)s)")
    add("--stack", type=int, default=NOISE_LEVELS, help="runs in one process of ours (%(default)s)")
    add("--images", type=int, default=CIFAR_IMAGES if on_gpu else 128, help="in an epoch (%(default)s)")
    add("--seconds", type=float, default=10 if on_gpu else 0.5, help="least per timing (%(default)s)")
    add("--precision", choices=PRECISIONS, default="bf16" if on_gpu else "fp32", help="ours")
    add("--compare-precisions", choices=PRECISIONS, nargs="+", help="time only ours, alone, in each of these")
    add("--fast-path", choices=["auto", "plain", "graph", "compile"], default="auto")
    add("--workers", type=int, default=0, help="of the textbook's DataLoaders (%(default)s)")
    add("--usd-per-hour", type=float, default=0.27, help="(%(default)s)")
    args = parser.parse_args()
    if min(args.pack, args.stack, *args.widths) < 1 or args.images < TRAIN_TO_TEST:
        parser.error(f"--widths, --pack and --stack must be 1 or more, and --images {TRAIN_TO_TEST} or more")
    return args


Measure = Callable[[int, Build, Recipe], Timing]  # the first is the number of processes


def compare_precisions(timing_of: Measure, args: argparse.Namespace) -> None:
    print(f"| Width | {' | '.join(args.compare_precisions)} |")
    print("|---" * (1 + len(args.compare_precisions)) + "|")
    for width in args.widths:
        recipe = replace(STUDY, width=width, fast_path=args.fast_path)
        timings = [timing_of(1, ours, replace(recipe, precision=name)) for name in args.compare_precisions]
        cells = [f"{timing.epoch_s:.2f} ({timing.path})" for timing in timings]
        print(f"| {width} | {' | '.join(cells)} |", flush=True)


def compare_loops(timing_of: Measure, args: argparse.Namespace) -> None:
    print(f"Ours is in {args.precision}. Packed: {args.pack} runs. Stacked: {args.stack} runs.\n")
    print(
        "| Width | Ours | Textbook | Ours packed | Textbook packed | Ours stacked | Ratio | TFLOPS | Path | Start |"
    )
    print("|---" * 10 + "|")
    hours: dict[Build, float] = {ours: 0.0, textbook: 0.0}
    for width in args.widths:
        recipe = replace(STUDY, width=width, precision=args.precision, fast_path=args.fast_path)
        timings = {
            (runs, build): timing_of(runs, build, recipe)
            for runs in sorted({1, args.pack})
            for build in hours
        }
        stacked = (
            timing_of(1, partial(ours, members=args.stack), recipe) if args.stack > 1 else timings[1, ours]
        )
        best = {
            build: min(
                [timings[1, build], timings[args.pack, build], *([stacked] if build is ours else [])],
                key=lambda timing: timing.epoch_s,
            )
            for build in hours
        }
        for build, timing in best.items():
            hours[build] += NOISE_LEVELS * (timing.epoch_s * recipe.epochs + timing.start_s) / 3600
        cells = [f"{timings[runs, build].epoch_s:.2f}" for runs in (1, args.pack) for build in hours]
        print(
            f"| {width} | {' | '.join(cells)} | {stacked.epoch_s:.2f} "
            f"| {best[textbook].epoch_s / best[ours].epoch_s:.2f}× "
            f"| {tflop_per_epoch(recipe) / best[ours].epoch_s:.3g} | {best[ours].path} "
            f"| {best[ours].start_s:.0f} s |",
            flush=True,
        )
    print(f"\nProjected for {NOISE_LEVELS * len(args.widths)} runs of {STUDY.epochs:,} epochs:")
    for build, total in hours.items():
        usd = total * args.usd_per_hour
        print(f"  {build.__name__}: {total:,.1f} hours, ${usd:,.2f} at ${args.usd_per_hour}/h")
    print(f"  ratio: {hours[textbook] / hours[ours]:.2f}×")


def main() -> None:
    device = machine.device()
    args = arguments(device.type == "cuda")
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}.")
    print(f"Seconds per epoch of {CIFAR_IMAGES:,} images, timed on {args.images:,}.\n")
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(args.pack, spawn) as pool:
        compare = compare_precisions if args.compare_precisions else compare_loops
        compare(lambda runs, build, recipe: measure(pool, manager.Barrier(runs), build, recipe, args), args)


if __name__ == "__main__":
    main()
