import random

import numpy as np
import pytest

from prmflow.model.prefixes import TokenCache


@pytest.mark.parametrize("size", [30, 100, 1000])
def test_a_slot_keeps_its_token_while_it_is_cached_or_pinned_and_none_is_lost(size):
    rng, cache, contents, pinned, paths = random.Random(0), TokenCache(size), {}, [], [()]
    for _ in range(2000):
        tokens = (*rng.choice(paths[-20:])[: rng.randrange(25)], *rng.choices(range(3), k=rng.randint(1, 5)))
        paths.append(tokens)
        cached = cache.longest_prefix(family := rng.randrange(2), tokens)
        if not cache.has_room(len(tokens)) or rng.random() < 0.1:
            cache.release()
            pinned.clear()
        pinned.append(sequence := cache.allocate(family, tokens, cached))
        contents |= {sequence.slots[end]: tokens[: end + 1] for end in range(len(cached), len(tokens))}
        for each in pinned:
            assert [contents[slot] for slot in each.slots] == [each.tokens[: n + 1] for n in range(len(each.tokens))]

    cache.release()
    whole = cache.allocate("other", (7,) * size, cache.longest_prefix("other", ()))
    assert np.sort(whole.slots).tolist() == list(range(size))
