"""Run with an old release of timm on the path. It imports only what all of them have."""

import timm.data

from tests.support.inputs import as_pil, photo
from tests.support.oracle import assert_parity


def its_recipes_are_native(release):
    assert timm.__version__ == release
    for policy in (None, "rand-m9-mstd0.5-inc1", "original", "augmix-m5"):
        for is_training in (False, True):
            recipe = timm.data.create_transform(32, is_training, auto_augment=policy, re_prob=0.5).transforms
            for seed in range(4):
                assert_parity(recipe, as_pil(photo()), seed=seed, strict=True)
