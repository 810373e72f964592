"""The hooks reach only lazy images on the thread that runs lazy code, and none outlasts its call."""

import functools
import inspect
import itertools
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import PIL.Image
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from dalivision import Compose
from dalivision._base.versions import KERNEL_REGISTRY
from dalivision._lazy import hooks
from dalivision._lazy.session import current_session
from tests.support.inputs import as_pil, photo
from tests.support.oracle import assert_parity, assert_same

RESIZE_CODE = F.resize.__code__
WHOLE = v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor()])


def state_of_hooks():
    """The code of each function that has a hook."""
    return [function.__code__ for function in hooks._hooks]


def is_hooked():
    return F.resize.__code__ is not RESIZE_CODE


@pytest.fixture(autouse=True)
def nothing_stays_replaced():
    Compose([lambda x: x], lazy=True)(photo())  # it finds the classes
    before = state_of_hooks()
    assert not any("target_of" in code.co_names for code in before)
    yield before
    assert state_of_hooks()[: len(before)] == before
    assert current_session() is None


def in_lazy_code(work, image=None):
    """Returns what `work()` gives while the hooks are installed and active."""

    def code(lazy):
        assert is_hooked()
        found.append(work())
        return lazy

    found = []
    Compose([code], lazy=True)(photo() if image is None else image)
    return found[0]


def on_another_thread(work):
    """Returns what `work()` gives on another thread while this one is in lazy code."""
    with ThreadPoolExecutor(1) as pool:
        return in_lazy_code(lambda: pool.submit(work).result())


EITHER_THREAD = pytest.mark.parametrize("where", [in_lazy_code, on_another_thread])


@EITHER_THREAD
def test_real_images_get_torchvisions_own_code(where):
    def work():
        with mock.patch("dalivision._eager.tracer.EagerTracer.trace_one", side_effect=AssertionError):
            results = WHOLE(as_pil(photo())), F.resize(photo(), 9), v2.RandomInvert(1)(photo())
        return results, list(map(type, results))

    assert_same(where(work), work())


def test_another_thread_gets_a_real_canvas():
    assert on_another_thread(lambda: type(PIL.Image.new("RGB", (9, 9)))) is PIL.Image.Image


def test_a_call_that_ends_leaves_the_hooks_to_one_on_another_thread():
    def code(image):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(Compose([lambda x: WHOLE(x)], lazy=True), as_pil(photo())).result()
        return WHOLE(image)

    assert_parity([code], as_pil(photo()), lazy=True, strict=True)


def test_threads_that_come_and_go_all_get_right_results():
    compose, expected = Compose([lambda x: WHOLE(x)], lazy=True), WHOLE(as_pil(photo()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda call: call(as_pil(photo())), [compose, compose, WHOLE] * 40))
    finally:
        sys.setswitchinterval(interval)
    assert all(torch.equal(each, expected) for each in results)


@EITHER_THREAD
def test_signatures_sources_and_pickles_are_the_real_ones(where):
    def work():
        functions = F.resize, F.to_tensor, v1.Resize.forward, v1.Compose.__call__, PIL.Image.new
        described = [(inspect.signature(f), inspect.getsource(f), f.__doc__) for f in functions]
        return described, [pickle.dumps(each) for each in (*functions, WHOLE, v1.Lambda(F.hflip))]

    assert where(work) == work()
    assert where(lambda: pickle.loads(pickle.dumps(F.resize))) is F.resize


@EITHER_THREAD
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_compiles_the_real_code(where):
    class Own(v1.CenterCrop):  # a new class, so that TorchScript has not cached it
        pass

    def flip_and_pad(image: torch.Tensor) -> torch.Tensor:
        return F.pad(F.vflip(image), [1])

    def work():
        return torch.jit.script(Own(9)), torch.jit.script(F.hflip), torch.jit.script(flip_and_pad)

    for scripted, plain in zip(where(work), (Own(9), F.hflip, flip_and_pad), strict=True):
        assert_same(scripted(photo()), plain(photo()))
        assert_parity([v2.RandomInvert(1), scripted], photo(), lazy=True)


@pytest.mark.full
@EITHER_THREAD
def test_torch_compile_traces_the_real_code_as_one_graph(where):
    def model(image):
        return F.hflip(normalize(v1.CenterCrop.forward(crop, image)))

    normalize, crop, image = v2.Normalize([0.5], [0.2]), v1.CenterCrop(20), photo() / 255
    torch.compiler.reset()
    compiled = torch.compile(lambda x: F.hflip(crop(x)), backend="eager", fullgraph=True)
    assert_same(where(lambda: compiled(image)), F.hflip(crop(image)))
    assert_same(compiled(image), F.hflip(crop(image)))
    assert_same(where(lambda: torch.compile(model, backend="eager")(image)), model(image))


@pytest.mark.full
def test_compiled_code_takes_a_lazy_image():
    crop = v1.CenterCrop(20)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: F.hflip(crop(x)) * 2, backend="eager")
    for _ in range(2):
        assert_parity([v2.RandomInvert(1), compiled, v2.Pad(1)], photo() / 255, lazy=True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_in_lazy_code_finishes_the_call(nothing_stays_replaced):
    def code(image):
        children.append(os.fork())
        return WHOLE(image)

    children, is_right = [], False
    try:
        result = Compose([code], lazy=True, strict=True)(as_pil(photo()))
        is_right = torch.equal(result, WHOLE(as_pil(photo()))) and state_of_hooks() == nothing_stays_replaced
    finally:
        if children == [0]:
            os._exit(not is_right)
    assert is_right
    assert os.waitpid(children[0], 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_another_thread_forks_meanwhile_has_no_hooks(nothing_stays_replaced):
    def fork():
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        is_right = False
        try:
            is_clean = state_of_hooks() == nothing_stays_replaced
            result = Compose([lambda x: WHOLE(x)], lazy=True, strict=True)(as_pil(photo()))
            is_right = is_clean and torch.equal(result, WHOLE(as_pil(photo())))
        finally:
            os._exit(not is_right)

    assert on_another_thread(fork) == 0


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_in_lazy_code_removes_the_hooks(error):
    def code(image):
        WHOLE(image)
        raise error

    with pytest.raises(error):
        Compose([lambda x: Compose([code])(x)], lazy=True).batch([as_pil(photo())] * 2)
    assert not is_hooked()


def interrupt_at(count, call, files):
    """Raises Ctrl-C in `call` before that many bytecodes of these files. Returns whether it got that far."""
    counter = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs that on some frame beforehand
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.full
def test_ctrl_c_at_any_bytecode_leaves_nothing_replaced(nothing_stays_replaced):
    image, flip = as_pil(photo(8, 8)), v1.RandomHorizontalFlip(1)
    compose = Compose([lambda x: flip(x)], lazy=True)
    files = tuple(map(os.path.normpath, ("_lazy/hooks.py", "_lazy/session.py", "_eager/batch.py")))
    for count in itertools.count():
        if not interrupt_at(count, lambda: compose(image), files):
            break
        assert not hooks._users, count
        assert not is_hooked(), count
        assert current_session() is None, count
    assert count > 500
    assert_same(compose(image), flip(image))


def test_ctrl_c_while_a_hook_is_made_does_no_harm(monkeypatch):
    monkeypatch.setattr(hooks, "_hooks", dict(hooks._hooks))
    add = functools.partial(hooks.hook(F, "adjust_gamma"), lambda original: lambda *_: "hooked")
    for count in itertools.count():
        if not interrupt_at(count, add, "hooks.py"):
            break
    assert in_lazy_code(lambda: F.adjust_gamma(photo(), 1)) == "hooked"
    assert_same(F.adjust_gamma(photo(), 1), photo())


def inverting(original):
    @functools.wraps(original)
    def patched(*arguments, **keywords):
        return v2.functional.invert(original(*arguments, **keywords))

    return patched


PATCHES = {
    "functional": lambda: mock.patch.object(F, "resize", inverting(F.resize)),
    "helper": lambda: mock.patch.object(F.F_pil, "resize", inverting(F.F_pil.resize)),
    "method": lambda: mock.patch.object(v1.Resize, "forward", inverting(v1.Resize.forward)),
    "conversion": lambda: mock.patch.object(F, "to_tensor", inverting(F.to_tensor)),
    "PIL": lambda: mock.patch.object(PIL.Image.Image, "resize", inverting(PIL.Image.Image.resize)),
    "kernel": lambda: mock.patch.dict(
        kernels := KERNEL_REGISTRY[v2.functional.resize],
        {PIL.Image.Image: inverting(kernels[PIL.Image.Image])},
    ),
}


def resize_in_every_way(image):
    window = F.resized_crop(image, 0, 0, 50, 50, [9, 9])
    return WHOLE(image), F.resize(image, 9), window, v2.Resize(9)(image), v2.functional.resize(image, [9])


@pytest.mark.parametrize("name", PATCHES)
def test_a_users_patch_is_honoured_whenever_it_is_made(name):
    def patches_midway(image):
        before = resize_in_every_way(image)
        with PATCHES[name]():
            during = resize_in_every_way(image)
        return before, during, resize_in_every_way(image)

    before, during, _ = assert_parity([patches_midway], as_pil(photo()), lazy=True)
    with pytest.raises(AssertionError):
        assert_same(before, during)
    with PATCHES[name]():
        assert_same(assert_parity([resize_in_every_way], as_pil(photo()), lazy=True), during)


def test_a_patch_that_is_made_in_lazy_code_outlasts_it(monkeypatch):
    own = inverting(F.hflip)
    in_lazy_code(lambda: monkeypatch.setattr(F, "hflip", own))
    assert F.hflip is own


def test_replaced_defaults_and_code_are_honoured_and_kept():
    defaults, code = F.resize.__defaults__, F.hflip.__code__
    try:
        F.resize.__defaults__ = (v1.InterpolationMode.NEAREST, *defaults[1:])
        F.hflip.__code__ = F.vflip.__code__
        for image in (photo(), as_pil(photo())):
            assert_parity([lambda x: F.hflip(F.resize(x, 20))], image, lazy=True)
        assert F.hflip.__code__ is F.vflip.__code__
    finally:
        F.resize.__defaults__, F.hflip.__code__ = defaults, code
