"""Seeded random recipes, shapes and strides against torchvision. `--long` runs many more."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import dalivision
from tests.support import contract
from tests.support.catalogue import CASES, Case
from tests.support.inputs import as_pil, noise
from tests.support.oracle import (
    EACH_LOWERING,
    LOWERINGS,
    accepted_by_torchvision,
    assert_batch_ends_as_the_loop,
    assert_same,
    attempt,
    in_torchvision,
)
from tests.support.strategies import apis, resizes, seeds, sizes, windows

pytestmark = pytest.mark.usefixtures("cuda_kernels_too")


@st.composite
def neighbourhoods(draw):
    api, odd = draw(apis), st.integers(0, 20).map(lambda radius: 2 * radius + 1)
    options = [
        api.GaussianBlur(draw(st.tuples(odd, odd)), (0.1, 8)),
        api.RandomRotation(180, Mode.BILINEAR, expand=draw(st.booleans()), fill=1),
        api.RandomAffine(180, (0.9, 0.9), (0.05, 8), 60, Mode.BILINEAR),
    ]
    return Case(draw(st.sampled_from(options)), "blend")


def _keeps_pixels_in_range(case):
    """The bounds are for values in [0, 1], and for one picture in and out."""
    t = case.transform
    is_unscaled = getattr(t, "scale", True) is False or (
        getattr(t, "value", None) in (None, "random") and hasattr(t, "value")
    )
    return not is_unscaled and not any(word in case.name for word in ("Five", "Ten", "Normalize"))


singles = [case for case in CASES if case.kind in ("exact", "blend") and _keeps_pixels_in_range(case)]
cases = st.one_of(
    resizes(), windows(), windows(), neighbourhoods(), st.sampled_from(singles), st.sampled_from(singles)
)
any_transforms = st.one_of(cases, st.sampled_from(CASES)).map(lambda case: case.transform)


@st.composite
def tensors(draw):
    lead = draw(st.sampled_from([(), (), (1,), (3,), (2, 2)]))
    channels = draw(st.sampled_from([3, 3, 3, 3, 1, 1, 2, 4, 13]))
    height, width = draw(sizes)
    dtype = draw(st.sampled_from([torch.uint8, torch.uint8, torch.float32]))
    whole = noise(*lead, channels, 2 * height + 1, 2 * width + 1, dtype=dtype, seed=draw(seeds))
    order = draw(st.sampled_from([(-3, -2, -1), (-2, -1, -3), (-1, -2, -3), (-2, -3, -1)]))
    whole = whole.movedim(order, (-3, -2, -1)).contiguous().movedim((-3, -2, -1), order)
    return draw(
        st.sampled_from(
            [
                whole[..., :height, :width].contiguous(),
                whole[..., :height, :width].clone(),
                whole[..., -height:, -width:],
                whole[..., 1::2, 1::2],
                whole[..., :1, :height, :width].expand(*lead, channels, -1, -1),
                whole[..., :height, :1].expand(*lead, -1, -1, width),
            ]
        )
    )


@st.composite
def pictures(draw):
    tensor, kind = draw(tensors()), draw(st.sampled_from(["tensor", "tensor", "typed", "pil"]))
    if kind == "pil":
        return as_pil(noise(draw(st.sampled_from([1, 3])), *tensor.shape[-2:], seed=draw(seeds))).copy()
    if kind == "typed":
        return tv_tensors.Video(tensor) if tensor.ndim > 3 else tv_tensors.Image(tensor)
    return tensor


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@given(st.lists(cases, min_size=1, max_size=3), pictures(), seeds)
def test_each_transform_meets_the_contract_on_the_oracles_input(lowering, recipe, value, seed):
    for case in recipe:
        oracle = attempt(case.transform, [value], seed)
        assume("INTERNAL ASSERT FAILED" not in str(oracle.error))  # a bug of torch's is no refusal
        if contract.check(case, value, lowering, seed, is_photo=False) is None:
            break
        value = oracle.value
        if torch.is_tensor(value) and value.is_floating_point() and not torch.equal(value.clamp(0, 1), value):
            break


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@given(st.lists(any_transforms, min_size=2, max_size=6), pictures(), seeds)
def test_fusion_changes_no_bit(lowering, recipe, value, seed):
    options = LOWERINGS[lowering]
    fused = attempt(dalivision.Compose(recipe, **options), [value], seed)
    apart = attempt(v2.Compose([dalivision.Compose([t], **options) for t in recipe]), [value], seed)
    oracle = attempt(in_torchvision(recipe, "cuda" in lowering), [value], seed)
    assert type(fused.error) is type(apart.error)
    if oracle.error is None:
        assert fused.state == apart.state == oracle.state
    if fused.error is None and "builtin" not in lowering:
        assert_same(fused.value, apart.value)
    elif fused.error is None and not any("Normalize" in type(t).__name__ for t in recipe):
        assert_same(fused.value, apart.value)  # one fn.crop_mirror_normalize rounds once, and two round twice


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@given(
    st.lists(any_transforms, min_size=1, max_size=4),
    tensors(),
    seeds,
    st.integers(2, 5),
    st.sampled_from([None, 1, 2]),
)
def test_strides_threads_and_chunks_change_no_bit(
    lowering, always_pipeline, recipe, tensor, seed, threads, batch_size
):
    options = {**LOWERINGS[lowering], "strict": True}
    plain = attempt(dalivision.Compose(recipe, num_threads=1, **options), [tensor.contiguous()], seed)
    assume(not isinstance(plain.error, dalivision.UnsupportedTransform))  # torchvision's bits go by strides
    if attempt(v2.Compose(recipe), [tensor], seed).error is None:
        assert plain.error is None
        other = dalivision.Compose(recipe, num_threads=threads, batch_size=batch_size, **options)
        assert_same(attempt(other, [tensor], seed).value, plain.value)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@given(
    st.lists(any_transforms, min_size=1, max_size=4),
    st.lists(pictures(), min_size=2, max_size=5),
    seeds,
    st.integers(1, 3),
)
def test_a_batch_of_unlike_samples_equals_the_loop(lowering, always_pipeline, recipe, values, seed, threads):
    compose = dalivision.Compose(recipe, num_threads=threads, **LOWERINGS[lowering])
    assume(accepted := accepted_by_torchvision(recipe, values, [seed]))
    assert_batch_ends_as_the_loop(compose, accepted * 2, seed)


@st.composite
def like_samples(draw):
    """They differ in their sizes alone, so that their batch may be traced once."""
    first, shapes = draw(pictures()), draw(st.lists(sizes, min_size=4, max_size=7))
    if not torch.is_tensor(first):
        return [as_pil(noise(len(first.mode), *shape, seed=n)) for n, shape in enumerate(shapes)]
    others = [noise(*first.shape[:-2], *shape, dtype=first.dtype, seed=n) for n, shape in enumerate(shapes)]
    return [first, *(other.as_subclass(type(first)) for other in others)]


optional_transforms = st.lists(any_transforms, min_size=1, max_size=2).map(v2.RandomApply)


@pytest.mark.parametrize("lowering", EACH_LOWERING)
@given(st.lists(any_transforms | optional_transforms, min_size=1, max_size=4), like_samples(), seeds)
def test_a_batch_of_like_samples_equals_the_loop(lowering, recipe, values, seed):
    compose = dalivision.Compose(recipe, **LOWERINGS[lowering])
    assume(len(accepted := accepted_by_torchvision(recipe, values, [seed])) >= 2)
    assert_batch_ends_as_the_loop(compose, accepted * 2, seed)
