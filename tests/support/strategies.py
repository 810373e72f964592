"""Hypothesis strategies that several property tests share."""

from hypothesis import strategies as st
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.catalogue import RESIZE_KINDS, Case

sides = st.one_of(st.integers(1, 9), st.integers(1, 100), st.sampled_from([15, 16, 17, 31, 32, 33, 64]))
sizes = st.tuples(sides, sides)
apis = st.sampled_from([v2, v2, v1])
seeds = st.integers(0, 2**16)


@st.composite
def resizes(draw):
    api, mode = draw(apis), draw(st.sampled_from(list(RESIZE_KINDS)))
    cls = draw(st.sampled_from([api.Resize, api.RandomResizedCrop]))
    return Case(cls(draw(sizes), interpolation=mode, antialias=draw(st.booleans())), RESIZE_KINDS[mode])


@st.composite
def windows(draw):
    api, padding = draw(apis), draw(st.tuples(*[st.integers(-3, 12)] * 4))
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric"]))
    options = [
        api.CenterCrop(draw(sizes)),
        api.Pad(padding, fill=1, padding_mode=mode),
        api.RandomCrop(draw(sizes), padding, pad_if_needed=draw(st.booleans()), padding_mode=mode),
        api.RandomHorizontalFlip(1),
        api.RandomVerticalFlip(1),
    ]
    return Case(draw(st.sampled_from(options)), "exact")
