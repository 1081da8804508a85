from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from despina.protocol.catalogue import Abilities
from despina.settings import DecoderSettings
from despina.supervisor.manager.budget import Footprint, MemoryBudget
from despina.supervisor.manager.profile import KvGroup, Profile

GB = 10**9
LAPTOP = MemoryBudget(memory_bytes=16 * GB)
EMBEDDER = Footprint(weights_bytes=GB // 10)


def chat_model(weights_bytes, context):
    """A token takes 100 KB."""
    return Profile(
        abilities=Abilities(max_model_len=context),
        weights_bytes=weights_bytes,
        kv_groups=[KvGroup(block_bytes=16 * 100_000)],
    )


def granted(budget, profile, **settings):
    return budget.grant(profile, DecoderSettings(**settings), num_ranks=1)


def test_a_small_embedder_fits_beside_a_chat_model_that_has_the_whole_kv_budget():
    chat = granted(LAPTOP, chat_model(9 * GB, context=128_000)).footprint

    assert chat.least_kv_bytes > 0.99 * chat.most_kv_bytes
    assert LAPTOP.fits([chat, EMBEDDER]) and not LAPTOP.fits([chat, chat])


def test_named_models_get_contexts_that_let_all_of_them_be_loaded():
    budget = replace(LAPTOP, kv_bytes=3 * GB).among([2 * GB] * 3, num_sharers=3)
    changes, footprint, context = granted(budget, chat_model(2 * GB, context=32_000))

    assert changes == {"kv_cache_memory_bytes": 3 * GB, "max_model_len": 10_000}
    assert context == 10_000 and budget.fits([footprint] * 3) and not budget.fits([footprint] * 4)
    assert budget.kv_shares([footprint] * 3) == [GB] * 3
    assert budget.kv_shares([footprint, EMBEDDER]) == [3 * GB, 0]


def test_only_models_that_may_be_loaded_together_limit_each_others_contexts():
    budget = replace(LAPTOP, kv_bytes=4 * GB, max_loaded=2).among([GB] * 5, num_sharers=5)

    assert granted(budget, chat_model(GB, context=32_000)).max_model_len == 20_000
    assert not budget.fits([EMBEDDER] * 3)


def test_a_pool_of_its_own_is_kept_whole():
    budget = replace(LAPTOP, kv_bytes=5 * GB, own_pools_bytes=GB)
    own = granted(budget, chat_model(GB, context=1000), kv_cache_memory_bytes=GB).footprint
    sharer = granted(budget, chat_model(GB, context=1000)).footprint

    assert budget.kv_shares([own, sharer, sharer]) == [GB, 2 * GB, 2 * GB]


def test_other_programs_memory_counts_only_against_a_second_model():
    assert LAPTOP.fits([Footprint(8 * GB)], room=4 * GB)
    assert not LAPTOP.fits([Footprint(8 * GB), EMBEDDER], room=4 * GB)


def test_kv_that_is_only_promised_pushes_out_no_model_on_a_busy_machine():
    chat = granted(LAPTOP, chat_model(2 * GB, context=128_000)).footprint
    assert chat.least_kv_bytes > 3 * GB and LAPTOP.fits([chat, EMBEDDER], room=3 * GB)


def test_a_given_kv_budget_yields_to_the_weights_of_further_models():
    budget = replace(LAPTOP, kv_bytes=8 * GB)
    models = [granted(budget, chat_model(size * GB, context=8000)).footprint for size in (4, 8)]
    assert budget.fits(models) and 3 * GB < sum(budget.kv_shares(models)) < 4 * GB


def test_a_model_that_cannot_fit_is_told_by_how_much():
    assert "needs 20.3 GB of memory" in LAPTOP.shortage(Footprint(20 * GB))
    assert LAPTOP.shortage(Footprint(15 * GB)) is None


@given(st.lists(st.tuples(st.integers(0, 6 * GB), st.integers(100, 100_000)), max_size=5))
def test_the_shares_of_models_that_fit_hold_their_contexts_within_the_memory(sizes):
    models = [granted(LAPTOP, chat_model(*each)).footprint for each in sizes]
    if len(models) > 1 and LAPTOP.fits(models):
        shares = LAPTOP.kv_shares(models)
        assert all(each.least_kv_bytes <= share for each, share in zip(models, shares, strict=True))
        assert sum(shares) + sum(each.weights_bytes for each in models) < LAPTOP.memory_bytes
