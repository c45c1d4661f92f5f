import numpy as np
import pytest

from vlmchat.backends.sampling import Sampler
from vlmchat.families.prompt import Prompt
from vlmchat.request import Sampling

LOGITS = np.log(np.float32([0.1, 0.5, 0.15, 0.25]))


def drawn(count, allowed=None, **settings):
    sampler = Sampler(Sampling(count, **settings), Prompt(np.array([3])))
    for _ in range(count):
        sampler.accept(sampler.sample(LOGITS, allowed))
    return sampler.tokens


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, np.array([1, 25, 2.25, 6.25]) / 34.5),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1, "top_p": 0.8}, np.array([0, 0.5, 0.15, 0.25]) / 0.9),
    ],
)
def test_tokens_are_drawn_at_the_right_rates(settings, shares):
    np.testing.assert_allclose(np.bincount(drawn(3000, seed=1, **settings), minlength=4) / 3000, shares, atol=0.03)


def test_top_k_keeps_the_first_of_tokens_that_tie():
    sampler = Sampler(Sampling(200, temperature=1, top_k=3, seed=1), Prompt(np.array([3])))
    for _ in range(200):
        sampler.accept(sampler.sample(np.float32([0, 1, 1, 1, 2, 1])))
    assert set(sampler.tokens) == {1, 2, 4}


def test_a_mask_shares_out_the_chances_among_the_allowed_tokens():
    tokens = drawn(3000, np.array([True, False, True, False]), seed=1, temperature=1)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 3000, [0.4, 0, 0.6, 0], atol=0.03)


def test_a_seed_repeats_an_answer_and_another_changes_it():
    first, again, other = (drawn(30, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"repetition_penalty": 2}, [1, -4, 3, 2]),
        ({"presence_penalty": 0.5}, [1.5, -2.5, 3, 4]),
        ({"frequency_penalty": 0.5}, [1, -2.5, 3, 4]),
        ({"logit_bias": ((2, -100),)}, [2, -2, -97, 4]),
    ],
)
def test_penalties_count_the_answer_and_only_the_repetition_penalty_counts_the_prompt(settings, expected):
    sampler, logits = Sampler(Sampling(**settings), Prompt(np.array([3, 3]))), np.float32([2, -2, 3, 4])
    for token in (0, 1, 0):
        sampler.accept(token)
    assert sampler.penalize(logits).tolist() == expected and logits.tolist() == [2, -2, 3, 4]
