"""Each private name of DALI, Numba, torch or torchvision that the package uses still means what it did."""

import copyreg
import ctypes
import importlib
import inspect
import io
import re
from pathlib import Path

import numba
import numpy as np
import PIL.Image
import pytest
import timm.data
import torch
from nvidia.dali import Pipeline, fn
from nvidia.dali.plugin.numba import NumbaFunction
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data._utils import collate, pin_memory
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import _functional_tensor, _presets, v2
from torchvision.transforms.v2 import _utils, functional
from torchvision.transforms.v2.functional import _geometry
from torchvision.tv_tensors import _torch_function_helpers

import dalivision
from dalivision._backends.dali import pool
from dalivision._base import versions
from dalivision._io import frames
from dalivision._loader import streams
from tests.support.inputs import as_pil, photo
from tests.support.private_names import foreign_private_names

BILINEAR, QUARTER_TURN = v1.InterpolationMode.BILINEAR, [0.0, 1.0, 0.0, -1.0, 0.0, 0.0]


def echo():
    pipeline = pool.construct(pool.Graph(lambda _: fn.external_source(name="x"), None, 1, 1))
    pipeline.build()
    return pipeline


def native_run():
    (output,) = pool._run_on_cpu(echo(), {"x": [np.arange(3)]}, None)
    return output.at(0).tolist() == [0, 1, 2]


def shutdown():
    pipeline = echo()
    pipeline._shutdown()
    return pipeline._pipe is None and "_shutdown()" in inspect.getsource(Pipeline.__del__)


def callback_hooks():
    source, operator = inspect.getsource(NumbaFunction.__init__), NumbaFunction.__new__(NumbaFunction)
    address, count = numba.uint64, numba.int32
    return (
        "self.run_fn = self._get_run_fn_cpu(" in source
        and "self.setup_fn = self._get_setup_fn_cpu(" in source
        and operator._run_fn_sig().args == (address, address, address, count) * 2
        and operator._run_fn_sig(batch_processing=True).args
        == (*(address, address, address, count) * 2, count)
        and operator._setup_fn_sig().args == (*(address, address, count) * 2, count)
    )


def helpers_can_skip_the_optimizer():
    source = inspect.getsource(numba.core.codegen.CPUCodeLibrary)
    uses = (
        "self._optimize_final_module()",
        "return self._shared_module",
    )
    return all(use in source for use in uses)


def hooks_are_recorded():
    module = torch.nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    return len(vars(module)["_forward_hooks"]) == len(vars(module)["_forward_pre_hooks"]) == 1


def global_hooks_are_recorded():
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_hook(print), hooks.register_module_forward_pre_hook(print):
        return len(hooks._global_forward_hooks) == len(hooks._global_forward_pre_hooks) == 1


def dual_level():
    with torch.autograd.forward_ad.dual_level():
        inside = torch.autograd.forward_ad._current_level
    return (inside, torch.autograd.forward_ad._current_level) == (0, -1)


def default_device_is_a_mode():
    with torch.device("meta"):
        inside = torch._C._is_torch_function_mode_enabled()
    return inside and not torch._C._is_torch_function_mode_enabled()


def return_type():
    with tv_tensors.set_return_type("TVTensor"):
        inside = _torch_function_helpers._must_return_subclass()
    return inside and not _torch_function_helpers._must_return_subclass()


def workers_take_turns():
    source = inspect.getsource(torch.utils.data.dataloader._MultiProcessingDataLoaderIter)
    uses = (
        "self._base_seed,",
        "self._try_put_index()",
        "next(self._worker_queue_idx_cycle)",
        "not self._shutdown",
    )
    return all(use in source for use in uses)


def a_wrapper_has_a_shape_and_asks_for_its_values():
    class Asking(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *arguments, **keywords: torch.tensor(7))

    real = torch.ones(2).as_subclass(Asking)
    with torch._C.DisableTorchFunctionSubclass():
        wrapper = torch.Tensor._make_wrapper_subclass(Asking, (2, 3))
        asked = wrapper.sum()
        with torch._C._DisableTorchDispatch():
            return (wrapper.shape, asked.item(), real.sum().item()) == ((2, 3), 7, 2)


def a_tensor_without_storage_cannot_be_exported():
    torch._C._set_storage_access_error_msg(tensor := torch.ones(2), "no memory")
    with pytest.raises(RuntimeError, match="no memory"):
        torch.utils.dlpack.to_dlpack(tensor)
    return True


def forward_mode_is_off_in_a_custom_function():
    class Asking(torch.autograd.Function):
        forward = staticmethod(lambda context: torch.tensor(torch._C._is_fwd_grad_enabled()))

    return torch._C._is_fwd_grad_enabled() and not Asking.apply()


def each_batch_passes_a_hook():
    seen = []

    class Watching(torch.utils.data.dataloader._MultiProcessingDataLoaderIter):
        def _process_data(self, data, *others):
            seen.append((data.tolist(), [worker.is_alive() for worker in self._workers]))
            return super()._process_data(data, *others)

    batches = Watching(torch.utils.data.DataLoader(range(99), 2, num_workers=1))
    return next(batches).tolist() == [0, 1] and seen == [([0, 1], [True])]


def a_workers_error_can_be_raised_again():
    try:
        raise OSError("gone")
    except OSError:
        wrapper = torch._utils.ExceptionWrapper(where="in a worker")
    with pytest.raises(OSError, match=r"(?s)in a worker.*gone"):
        wrapper.reraise()
    return True


def a_shuffled_stream_shows_its_generator():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"a": [1, 2]}).to_iterable_dataset()
    return streams.shuffle_checksum(rows.shuffle(1)) != streams.shuffle_checksum(rows.shuffle(2))


def it_tells_how_bytes_are_resized():
    def interpolate(image):
        return torch.nn.functional.interpolate(image[None], (30, 40), mode="bilinear", antialias=True)[0]

    as_bytes, as_floats = interpolate(photo()), interpolate(photo().float()).round().byte()
    expected = as_bytes if _geometry._do_native_uint8_resize_on_cpu(BILINEAR) else as_floats
    return functional.resize(photo(), [30, 40]).equal(expected)


def the_runtime_can_be_switched_off():
    def allocate():
        return np.zeros(3).sum()

    with pytest.raises(numba.TypingError):
        numba.njit(_nrt=False)(allocate)()
    return numba.njit(_nrt=False)(lambda: 7)() == 7


def pil_keeps_its_state_in_attributes():
    """Older releases have `im` and `mode` without the underscore."""
    image = PIL.Image.new("L", (4, 3))
    state = {name.lstrip("_"): value for name, value in vars(image).items()}
    return (vars(image)["_size"], state["mode"], state["im"]) == ((4, 3), "L", image.im)


def reading_metadata_sets_only_known_attributes():
    PIL.Image.new("L", (4, 3)).save(file := io.BytesIO(), "PNG")
    image = PIL.Image.open(file)
    state = vars(image)
    was_unread = (state["_exif"], state["_text"], state["_exclusive_fp"], state["_fp"]) == (
        None,
        None,
        False,
        file,
    )
    image.readonly = 7
    is_kept = state.get("_readonly", state.get("readonly")) == 7
    return was_unread and is_kept and image.getexif() is state["_exif"] and image.text is state["_text"]


def modules_keep_their_members_in_dicts():
    state = vars(torch.nn.Sequential(norm := torch.nn.BatchNorm1d(1)))
    return state["_modules"] == {"0": norm} and (
        "weight" in vars(norm)["_parameters"] and "running_mean" in vars(norm)["_buffers"]
    )


CONTRACTS = {
    "_MultiProcessingDataLoaderIter _base_seed _try_put_index _worker_queue_idx_cycle": workers_take_turns,
    "_process_data _workers": each_batch_passes_a_hook,
    "_index_sampler": lambda: list(torch.utils.data.DataLoader(range(3), 2)._index_sampler) == [[0, 1], [2]],
    "_iterator": lambda: (
        "self._iterator._reset(self)" in inspect.getsource(torch.utils.data.DataLoader.__iter__)
    ),
    "_calc_blended_weights": lambda: (
        timm.data.auto_augment.AugMixAugment([])._calc_blended_weights(np.ones(2), 0.25)
        == pytest.approx([1 / 3, 1 / 4])
    ),
    "_pipe": native_run,
    "_shutdown": shutdown,
    "_get_run_fn_cpu _get_setup_fn_cpu": callback_hooks,
    "_library": lambda: (
        numba.cfunc("void()")(lambda: None)._library.serialize_using_object_code()[1] == "object"
    ),
    "_optimize_final_module _final_module _shared_module": helpers_can_skip_the_optimizer,
    "_nrt": the_runtime_can_be_switched_off,
    "_getvalue": lambda: callable(numba.core.cgutils._StructProxy._getvalue),
    "_python_dispatch _schema": lambda: (
        hasattr(torch.utils._python_dispatch, "TorchDispatchMode")
        and "generator" in [argument.name for argument in torch.ops.aten.rand.generator._schema.arguments]
    ),
    "_pytree": lambda: tree_unflatten(*tree_flatten({"a": (1, [2])})) == {"a": (1, [2])},
    "_utils": lambda: (
        torch.Tensor in collate.default_collate_fn_map
        and pin_memory.pin_memory([1]) == [1]
        and a_workers_error_can_be_raised_again()
    ),
    "_ex_iterable": a_shuffled_stream_shows_its_generator,
    "_slotnames": lambda: (
        copyreg._slotnames(type("Slotted", (), {"__slots__": ("a", "__weakref__")})) == ["a"]
    ),
    "_C _is_tracing": lambda: torch._C._is_tracing() is False,
    "_functorch": lambda: torch.vmap(lambda x: x * torch._C._functorch.is_functorch_wrapped_tensor(x))(
        torch.ones(1)
    ),
    "_are_functorch_transforms_active": lambda: (
        torch.vmap(lambda x: x * torch._C._are_functorch_transforms_active())(torch.ones(1))
        and not torch._C._are_functorch_transforms_active()
    ),
    "_is_torch_function_mode_enabled": default_device_is_a_mode,
    "_nn _parse_to": lambda: (
        torch._C._nn._parse_to("cpu", torch.half)[:2] == (torch.device("cpu"), torch.half)
    ),
    "_make_wrapper_subclass _DisableTorchDispatch": a_wrapper_has_a_shape_and_asks_for_its_values,
    "_set_storage_access_error_msg": a_tensor_without_storage_cannot_be_exported,
    "_is_alias_of": lambda: (
        torch._C._is_alias_of(x := torch.empty(2, 3, device="meta"), x.reshape(6))
        and not torch._C._is_alias_of(x, x.T.reshape(6))
    ),
    "_fix_weakref": lambda: torch.ones(1)._fix_weakref() is None,
    "_is_fwd_grad_enabled": forward_mode_is_off_in_a_custom_function,
    "_swap_tensor_impl": lambda: (
        torch._C._swap_tensor_impl(first := torch.ones(1), torch.zeros(2)) or len(first) == 2
    ),
    "_new": lambda: (
        (image := PIL.Image.new("L", (4, 3), 7))._new(image.im.crop((0, 0, 2, 1))).tobytes() == b"\7\7"
    ),
    "_exif _exclusive_fp _fp _readonly _text": reading_metadata_sets_only_known_attributes,
    "_im _mode _size": pil_keeps_its_state_in_attributes,
    "_parameters _buffers _modules": modules_keep_their_members_in_dicts,
    "_current_level": dual_level,
    "_is_in_bad_fork": lambda: torch.cuda._is_in_bad_fork() is False,
    "_forward_hooks _forward_pre_hooks": hooks_are_recorded,
    "_global_forward_hooks _global_forward_pre_hooks": global_hooks_are_recorded,
    "_call_impl _compiled_call_impl": lambda: (
        "self._compiled_call_impl(" in (source := inspect.getsource(torch.nn.Module.__call__))
        and "self._call_impl(" in source
    ),
    "_transformed_types": lambda: v2.Transform._transformed_types == (torch.Tensor, PIL.Image.Image),
    "_torch_function_helpers _must_return_subclass": return_type,
    "_presets": lambda: _presets.ImageClassification(crop_size=8).crop_size == [8],
    "_fill _get_fill": lambda: _utils._get_fill(v2.Pad(1, {int: 3, "others": 4})._fill, str) == 4,
    "_call_kernel": lambda: (
        v2.Identity()._call_kernel(functional.invert, "passed through") == "passed through"
    ),
    "_KERNEL_REGISTRY": lambda: (
        PIL.Image.Image in functional._utils._KERNEL_REGISTRY[functional.rgb_to_grayscale]
    ),
    "_log_ratio": lambda: v2.RandomResizedCrop(8, ratio=(1.0, 1.0))._log_ratio.tolist() == [0, 0],
    "_geometry _check_interpolation": lambda: (
        {_geometry._check_interpolation(x) for x in (2, BILINEAR)} == {BILINEAR}
    ),
    "_parse_pad_padding": lambda: _geometry._parse_pad_padding([1, 2, 3, 4]) == [1, 3, 2, 4],
    "_center_crop_parse_output_size": lambda: _geometry._center_crop_parse_output_size([3]) == [3, 3],
    "_compute_resized_output_size": lambda: _geometry._compute_resized_output_size((3, 5), 4, None) == [4, 6],
    "_do_native_uint8_resize_on_cpu": it_tells_how_bytes_are_resized,
    "_get_inverse_affine_matrix": lambda: all(
        np.allclose(module._get_inverse_affine_matrix([0, 0], 90, [0, 0], 1, [0, 0]), QUARTER_TURN)
        for module in (v1.functional, _geometry)
    ),
    "_functional_tensor _compute_affine_output_size": lambda: all(
        module._compute_affine_output_size(QUARTER_TURN, 6, 4) == (4, 6)
        for module in (_functional_tensor, _geometry)
    ),
    "_get_perspective_coeffs": lambda: np.allclose(
        v1.functional._get_perspective_coeffs(*[[[0, 0], [4, 0], [4, 4], [0, 4]]] * 2),
        np.eye(3).flat[:8],
        atol=1e-6,
    ),
    "_AUGMENTATION_SPACE": lambda: (
        v2.RandAugment._AUGMENTATION_SPACE["Rotate"][0](2, 8, 8).tolist() == [0, 30]
    ),
    "_PARTIAL_AUGMENTATION_SPACE": lambda: "Color" not in v2.AugMix._PARTIAL_AUGMENTATION_SPACE,
    "_augmentation_space": lambda: (
        v1.RandAugment()._augmentation_space(2, (8, 8))["Rotate"][0].tolist() == [0, 30]
    ),
    "_policies": lambda: v2.AutoAugment()._policies == v1.AutoAugment().policies,
    "_PARAMETER_MAX": lambda: v1.AugMix()._PARAMETER_MAX == v2.AugMix()._PARAMETER_MAX == 10,
    "_sample_dirichlet": lambda: v2.AugMix()._sample_dirichlet(torch.ones(1, 1)).item() == pytest.approx(1),
}


@pytest.mark.parametrize("names", CONTRACTS)
def test_private_name(names):
    assert CONTRACTS[names]()


def test_no_private_name_is_used_without_a_contract():
    of_python = {"_replace", "_make", "_fields", "_asdict", "_getframe"}
    pinned = {*" ".join(CONTRACTS).split(), "_convert_to_rgb"}  # open_clip's source is pinned by its hash
    assert sorted(foreign_private_names(dalivision) - of_python - pinned) == []


def test_the_scan_finds_each_way_to_use_a_private_name(tmp_path, monkeypatch):
    (tmp_path / "scanned").mkdir()
    (tmp_path / "scanned/__init__.py").write_text("""
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

class Mixin:
    def count(self):
        return len(self._workers) + self._own

class Epoch(Mixin, _MultiProcessingDataLoaderIter):
    def _process_data(self, other):
        self._own = other._attribute, getattr(other, "_by_string"), other._own, self._helper()

    def _helper(self):
        pass
""")
    monkeypatch.syspath_prepend(tmp_path)
    expected = "_MultiProcessingDataLoaderIter _workers _process_data _attribute _by_string"
    assert foreign_private_names(importlib.import_module("scanned")) == set(expected.split())


@pytest.mark.skipif(not versions.PILLOW_EXPORTS_PIXELS, reason="this Pillow has no Arrow interface")
@pytest.mark.parametrize("channels", [1, 3])
def test_pillow_exports_its_pixels(channels):
    image = as_pil(photo()[:channels]).copy()
    address, pixel_stride, capsule = frames.exported_pixels(image)
    assert type(capsule).__name__ == "PyCapsule"
    at = address + (5 * image.width + 7) * pixel_stride
    assert list(ctypes.string_at(at, channels)) == photo()[:channels, 5, 7].tolist()


def test_one_module_makes_every_call_to_torchs_cuda():
    sources = {path: path.read_text() for path in Path(dalivision.__file__).parent.rglob("*.py")}
    users = [path.name for path, text in sources.items() if re.search(r"torch\.cuda|torch import cuda", text)]
    assert users == ["cuda.py"]


def test_translators_reach_the_sample_only_through_their_tracer():
    rules = Path(dalivision.__file__).parent / "_rules"
    sources = {path: path.read_text() for path in rules.rglob("*.py")}
    assert len(sources) > 10
    assert not [name for name, text in sources.items() if re.search(r"\bs\.sample\b", text)]
