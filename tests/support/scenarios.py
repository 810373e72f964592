"""Checks that could hang or crash the interpreter. `run` gives each a process of its own and a time limit."""

import contextlib
import ctypes
import gc
import importlib
import mmap
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from dalivision._backends.cpu import running
from tests.support.catalogue import CASES, MEAN, STD
from tests.support.inputs import as_pil, noise, photo, photos
from tests.support.oracle import BUILTIN, IDENTICAL, LOWERINGS, assert_close, assert_same, attempt, seed_all

NORM = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
# Both lowerings give these torchvision's bits.
EXACT = [v2.RandomCrop(48, 4), v2.RandomHorizontalFlip(), v2.RandomInvert()]


TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
TWO_RANKS += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(scenario, *args, timeout=400, prefix=(), **environment):
    command = [
        *prefix,
        sys.executable,
        "-m",
        "tests.support.scenarios",
        scenario.__module__,
        scenario.__name__,
    ]
    return launch([*command, *map(str, args)], timeout, **environment)


def launch(command, timeout=400, **environment):
    environment = {"GLOO_SOCKET_IFNAME": "lo", **environment}
    with subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    return output


def run_forked(scenario, *args, timeout=400):
    """For a scenario that needs no new interpreter: its process is a fork of one that has the imports."""
    multiprocessing.set_forkserver_preload([__name__])
    method = "spawn" if any("cuda" in str(each) for each in args) else "forkserver"  # CUDA survives no fork
    with ProcessPoolExecutor(1, multiprocessing.get_context(method), _settle) as pool:
        process = pool.submit(os.getpid).result()
        try:
            return pool.submit(scenario, *args).result(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


def _settle():
    if os.environ.get("DALIVISION_TESTS_STANDIN"):
        importlib.import_module("tests.support.standin.torch_cuda").install()
    gc.freeze()  # what the imports made, which is slow to walk at each fork and exit
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)


def through_pipeline(transforms, lowering, **options):
    """A Compose whose every call goes through DALI's threads, however small."""
    mock.patch.object(running, "MIN_PIPELINE_VALUES", 0).start()
    return dalivision.Compose(transforms, **{"num_threads": 2, **LOWERINGS[lowering], **options})


class Clips(data.Dataset):
    """Clips large enough to take a pipeline, in a worker too."""

    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(noise(3, 3, 400, 500, seed=index))


def workers(start_method):
    """Both lowerings take their turn in the same workers. Spawned ones are slow to start, so they persist."""
    if start_method == "forkserver":
        multiprocessing.set_forkserver_preload(["tests.support.scenarios"])
    ours = v2.Compose(
        [dalivision.Compose(EXACT, num_threads=2, operators=each) for each in ("auto", "builtin")]
    )
    Clips(ours)[0]
    for persistent in (True,) if start_method == "spawn" else (False, True):
        epochs = []
        for transform, context in ((ours, start_method), (v2.Compose(EXACT * 2), "fork")):
            seed_all(0)
            options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": context}
            loader = data.DataLoader(Clips(transform), 2, shuffle=True, **options)
            epochs.append([list(loader), list(loader)])
        assert_same(*epochs)
        assert not torch.equal(epochs[0][0][0], epochs[0][1][0])


def loader_settings(lowering):
    """An array gives the same bits before, in and after any kind of loader."""
    array = noise(512, 960, 3).numpy()
    compose = dalivision.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)], strict=True, **LOWERINGS[lowering])
    before = compose(array)
    warnings.filterwarnings("ignore", ".*pin_memory")
    for num_workers, pin_memory in ((0, False), (0, True), (2, False), (2, True)):
        loader = data.DataLoader(
            [array] * 2, None, collate_fn=compose, num_workers=num_workers, pin_memory=pin_memory
        )
        assert_same([*loader, compose(array)], [before] * 3)


def fork_during_a_call(lowering):
    compose, clip = through_pipeline([v2.RandomInvert(1)], lowering), photos(6, 300, 400)
    is_done, failures, expected = threading.Event(), [], 255 - clip
    # A fork during an operator's first use leaves torch locked in the child, and this one is the test's own.
    assert not torch.equal(clip, expected)

    def keep_calling():
        while not is_done.is_set():
            failures.extend([] if torch.equal(compose(clip), expected) else ["wrong"])

    threads = [threading.Thread(target=keep_calling) for _ in range(2)]
    for thread in threads:
        thread.start()
    for number in range(12):
        if (child := os.fork()) == 0:
            gc.collect(2 if number < 2 else 0)
            status = int(not torch.equal(compose(clip), expected))
            (sys.exit if number < 2 else os._exit)(status)
        failures.extend(filter(None, [os.waitpid(child, 0)[1]]))
    is_done.set()
    for thread in threads:
        thread.join()
    assert not failures


def gpu_in_a_worker():
    loader = data.DataLoader(
        Clips(dalivision.Compose(EXACT, device="cuda")), num_workers=1, multiprocessing_context="fork"
    )
    error = attempt(list, [loader], 0).error
    assert "dalivision.DataLoader" in str(error), error


def exit_in_mid_epoch(*lowerings):
    global epochs  # still alive at exit
    composes = [through_pipeline(EXACT, lowering) for lowering in lowerings]
    epochs = [iter(dalivision.DataLoader(list(photos(40)), 4, transform=t, num_workers=1)) for t in composes]
    list(map(next, epochs))
    for compose in composes:
        threading.Thread(target=lambda t=compose: [t(photos(4)) for _ in iter(int, 1)], daemon=True).start()
    threading.Event().wait(0.5)


def threads(lowering):
    compose, wrong = through_pipeline([v2.RandomHorizontalFlip(1), v2.RandomInvert(1)], lowering), []

    def work(number):
        for call in range(500):
            clip = noise(3, 3, 20 + number, 30, seed=number * 500 + call)
            if not torch.equal(compose(clip).cpu(), 255 - clip.flip(-1)):
                wrong.append((number, call))
        finished.append(number)

    finished, pool = [], [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in pool:
        thread.start()
    for thread in pool:
        thread.join()
    assert (wrong, len(finished)) == ([], 4)


def interruptions(lowering):
    composes = [
        through_pipeline([v2.Pad(1), v2.RandomInvert(1)], lowering, num_threads=count) for count in (1, 2, 3)
    ]
    clips = [noise(6, 3, 150, 200, seed=seed) for seed in range(7)]
    expected = [255 - v2.Pad(1)(clip) for clip in clips]
    for compose in composes:  # it is runs that are to be interrupted, not the compiler
        compose(clips[0])
        compose.batch(clips[0])
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    generator = random.Random(0)
    for trial in range(200):
        compose = composes[trial % 3]
        try:
            signal.setitimer(
                signal.ITIMER_REAL, generator.uniform(1e-5, 4e-3), 0.2
            )  # again, if it is swallowed
            while True:
                (compose.batch if trial % 2 else compose)(clips[(trial + 1) % 7])
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert torch.equal(compose(clips[trial % 7]).cpu(), expected[trial % 7])
    if (child := os.fork()) == 0:  # no lock was left held, and no pipeline left behind
        sys.exit("cuda" not in lowering and not torch.equal(composes[1](clips[0]), expected[0]))
    assert os.waitpid(child, 0)[1] == 0


def _fenced(tensor, is_at_end):
    """A copy whose first or last byte touches a page that cannot be read or written."""
    pages = -(-tensor.nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.data_ptr() + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - tensor.nbytes if is_at_end else mmap.PAGESIZE
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def guard_pages():
    """Inputs and outputs lie against guard pages. Each result is also that of ordinary memory."""
    empty, checked, fences = torch.empty, 0, []
    transforms = [case.transform for case in CASES if case.name.startswith("v2")]
    transforms += [v2.Resize(size, Mode.BICUBIC) for size in ((1, 1), (3, 33), (40, 5), (33, 32))]
    for shape in ((1, 1), (2, 17), (33, 15), (32, 16), (71, 83)):
        for dtype, channels, is_interleaved, is_at_end in (
            (torch.uint8, 3, False, True), (torch.uint8, 3, True, True), (torch.uint8, 3, True, False),
            (torch.uint8, 1, False, False), (torch.uint8, 4, True, True),
            (torch.float32, 3, True, True), (torch.float32, 3, False, False), (torch.float32, 1, False, True),
        ):  # fmt: skip
            plain = noise(channels, *shape, dtype=dtype)
            fenced = _fenced(plain.permute(1, 2, 0) if is_interleaved else plain, is_at_end)
            fenced = fenced.permute(2, 0, 1) if is_interleaved else fenced

            def fenced_empty(size, is_at_end=is_at_end, **options):
                fences.append(size)
                return _fenced(empty(size, **options), is_at_end)

            for transform in transforms:
                compose = dalivision.Compose([transform], strict=True)
                expected = attempt(compose, [plain], 1)
                if expected.error is None:
                    with mock.patch(
                        "dalivision._backends.render.torch",
                        mock.Mock(wraps=torch, empty=fenced_empty, Tensor=torch.Tensor),
                    ):
                        assert_same(attempt(compose, [fenced], 1).value, expected.value)
                    checked += 1
    assert checked > 2000
    assert len(fences) > 2000


def digest():
    """A checksum of results whose bits are the same on every processor."""
    import hashlib

    recipes = [
        [v2.RandomResizedCrop((40, 70), interpolation=mode), v2.RandomHorizontalFlip()] for mode in (2, 3)
    ]
    seed_all(0)
    results = [
        dalivision.Compose(r)(x) for r in recipes for x in (photos(2), as_pil(photo()), noise(3, 200, 9))
    ]
    return hashlib.sha256(b"".join(v2.functional.to_image(x).numpy().tobytes() for x in results)).hexdigest()


def with_scalar_versions():
    from dalivision._backends.cpu.compiled import vector

    assert vector.transpose is vector.scalar_transpose
    for case in CASES:
        if case.name.startswith("v2") and (case.kind in ("exact", "blend") or "resize" in case.kind):
            for value in (
                noise(3, 83, 71),
                noise(2, 35, 1, 3).permute(0, 3, 1, 2),
                as_pil(photo()),
                photo() / 255,
            ):
                ours, theirs = (
                    attempt(dalivision.Compose([case.transform]), [value], 1),
                    attempt(case.transform, [value], 1),
                )
                assert type(ours.error) is type(theirs.error), (case, ours.error)
                assert_close(
                    ours.value, theirs.value, IDENTICAL if case.kind == "exact" else BUILTIN, case.scale
                )
    print(digest())


def kernel_without_memory():
    import resource

    compose = dalivision.Compose(
        [v2.Resize((20_000, 20_000), Mode.NEAREST), v2.GaussianBlur(3), v2.CenterCrop(4)]
    )
    dalivision.Compose([v2.Resize(20, Mode.NEAREST), v2.GaussianBlur(3), v2.CenterCrop(4)])(photo())
    for room in (2**28, 2**31):  # too little for a frame, and then for a kernel's own scratch
        resource.setrlimit(resource.RLIMIT_AS, (_status("VmSize") * 1024 + room, resource.RLIM_INFINITY))
        error = attempt(compose, [photo()], 0).error
        assert "kernel failed" in str(error), error
        assert torch.equal(dalivision.Compose([v2.RandomInvert(1)])(photo()), 255 - photo())


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))


@contextlib.contextmanager
def measured_memory():
    """The most bytes that the block adds to the process, and those that it leaves there."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    memory, before = types.SimpleNamespace(), _status("VmRSS")
    yield memory
    memory.peak, memory.kept = (1024 * (_status(field) - before) for field in ("VmHWM", "VmRSS"))


def _usage():
    gc.collect()
    return _status("VmRSS") / 1024, _status("Threads")


def growth(lowering, rounds):
    def make():
        return through_pipeline(
            [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.RandomApply([v2.Pad(1)], 0.2), *NORM],
            lowering,
        )

    compose, source = make(), noise(2, 3, 200, 300)
    sizes = [(20 + number % 40 * 4, 30 + number // 40 * 10) for number in range(1000)]

    def call_on_each_size():
        seed_all(0)  # the same draws each time, so that no graph is new after the first
        for height, width in sizes:
            compose(source[..., :height, :width])

    def make_and_drop(count):
        for number in range(count):
            seed_all(number % 10)
            make()(source)

    call_on_each_size()
    make_and_drop(10)
    megabytes, thread_count = _usage()
    for _ in range(rounds):
        call_on_each_size()
    make_and_drop(10 * rounds)
    after = _usage()
    assert after[0] - megabytes < 2.5 * rounds, (megabytes, after)
    assert after[1] == thread_count, (thread_count, after)


def peak_memory():
    compose = dalivision.Compose(
        [v2.RandomResizedCrop(224), v2.ColorJitter(1, 1, 1), v2.GaussianBlur(5), *NORM], num_threads=2
    )
    compose(photos(8, 375, 500))
    clip = photo(375, 500).repeat(1000, 1, 1, 1)
    with measured_memory() as memory:
        result = compose(clip)
    assert memory.peak - result.nbytes < result.nbytes / 4 + 100e6


def huge_tensors(lowering):
    """More than 2^31 values, as many frames and as one."""
    options = {"num_threads": 2, "strict": True, **LOWERINGS[lowering]}
    for shape in ((2100, 1, 1024, 1024), (1, 46_400, 46_400)):
        huge = torch.zeros(shape, dtype=torch.uint8)
        huge.view(-1)[-huge.shape[-1] :] = torch.arange(huge.shape[-1]).byte()
        result = dalivision.Compose([v2.RandomHorizontalFlip(1)], **options)(huge)
        assert torch.equal(result.view(-1)[-shape[-1] :].cpu(), huge.view(-1)[-shape[-1] :].flip(0))
        assert result.view(-1)[: -shape[-1]].max() == 0
        del result
        if "builtin" not in lowering:
            huge[..., -600:, :] = 200
            result = dalivision.Compose([v2.Resize((256, 256))], **options)(huge).cpu()
            assert result[..., -1, :].unique().tolist() == [200]
            assert not result[..., 0, :].any()


def compiled_model(lowering):
    model = torch.nn.Sequential(
        dalivision.Compose([v2.Pad(1), *NORM], strict=True, **LOWERINGS[lowering]), torch.nn.ReLU()
    )
    compiled = torch.compile(model, backend="aot_eager")
    for seed in range(3):
        assert_same(
            compiled(noise(2, 3, 20, 30 + seed, seed=seed)), model(noise(2, 3, 20, 30 + seed, seed=seed))
        )


if __name__ == "__main__":
    _settle()
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
