from collections import Counter

from despina.protocol.calls import GenerationRequest
from despina_gateway.routing.affinity import affinity_key, by_preference

SYSTEM = {"role": "system", "content": "Be brief."}


def key(*messages, **fields):
    return affinity_key(GenerationRequest(messages=list(messages) or None, **fields))


def user(text):
    return {"role": "user", "content": text}


def test_later_turns_keep_the_key_and_a_shared_system_prompt_does_not_give_it():
    first = key(SYSTEM, user("Hello"))

    assert key(SYSTEM, user("Hello"), {"role": "assistant", "content": "Hi"}, user("Bye")) == first
    assert key(SYSTEM, user("Hullo")) != first


def test_a_raw_prompt_is_known_by_its_start():
    assert key(prompt="a" * 1024 + "b") == key(prompt="a" * 1024) != key(prompt="a" * 1023 + "b")
    assert key(prompt=[1] * 256 + [2]) == key(prompt=[1] * 256) != key(prompt=[1] * 255 + [2])


def test_a_session_id_wins_and_is_not_given_away():
    assert key(prompt="a", session_id="secret") == key(user("b"), session_id="secret")
    assert key(prompt="a", session_id="secret") != key(prompt="a", session_id="other")
    assert "secret" not in key(prompt="a", session_id="secret")


def test_keys_spread_over_the_ranks_and_one_hot_key_spills_over():
    idle = dict.fromkeys("abcd", 0)
    homes = Counter(by_preference(str(number), idle)[0] for number in range(1000))
    assert min(homes[rank] for rank in idle) > 200

    loads = dict(idle)
    for _ in range(100):
        loads[by_preference("hot", loads)[0]] += 1
    assert loads[by_preference("hot", idle)[0]] == max(loads.values()) == 44  # 1.75 * 25
