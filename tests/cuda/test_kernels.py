"""Each kernel against plain PyTorch in float32: on a GPU, or in Triton's interpreter (see test_interpreter.py)."""

import os
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from PIL import Image

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from tests.cuda.blocks import converted  # noqa: E402
from vlmchat.backends.cuda import quantize  # noqa: E402
from vlmchat.backends.cuda.batch import PAGE, RowFormat, Spans  # noqa: E402
from vlmchat.backends.cuda.fused import FusedOps  # noqa: E402
from vlmchat.backends.cuda.kernels import decode_attention, matvec  # noqa: E402
from vlmchat.backends.cuda.matrix import Matrix  # noqa: E402
from vlmchat.backends.cuda.torch_ops import TorchOps  # noqa: E402
from vlmchat.backends.cuda.weights import DeltaRule, Heads, NormWeights  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = (
    [] if INTERPRETED else [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter cannot compute in bfloat16
PLAIN = TorchOps(DEVICE, torch.float32)


@pytest.fixture(autouse=INTERPRETED, scope="module")
def patched_once():
    """The interpreter would patch all of `triton.language` anew for each call in a kernel: that is most of its time."""
    from triton.runtime import interpreter

    patch_language, done = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once)
        yield


@pytest.fixture
def fused():
    torch.manual_seed(0)
    return FusedOps(DEVICE, DTYPE, (8, 6) if INTERPRETED else torch.cuda.get_device_capability(), 8, {})


def noise(*shape, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(DEVICE, DTYPE)


def wide(value):
    """A copy in float32."""
    if isinstance(value, Matrix) and value.scales is not None:
        return replace(value, bias=wide(value.bias))
    if is_dataclass(value):
        return replace(value, **{field.name: wide(getattr(value, field.name)) for field in fields(value)})
    return value.to(torch.float32, copy=True) if torch.is_tensor(value) and value.is_floating_point() else value


def assert_near(actual, expected, roundings=1.5):
    """In each row, to within a few roundings of the 16-bit type."""
    assert actual.shape == expected.shape
    errors = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    assert errors.max() < roundings * torch.finfo(DTYPE).eps


def normaliser(width, centred=False):
    return NormWeights(noise(width, scale=0.3, mean=1), 0.1, noise(width) if centred else None, centred)


def matrix(outputs, inputs, bits, bias=True):
    """`bits` may name one of GGUF's types."""
    if isinstance(bits, str):
        return replace(converted([bits], outputs, inputs, DEVICE)[0], bias=noise(outputs) if bias else None)
    whole = Matrix(noise(outputs, inputs, scale=inputs**-0.5), inputs, noise(outputs) if bias else None)
    return whole if bits == 16 else quantize.round_to_nearest(whole, bits)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation", "gated", "centred"),
    [(22, 2200, "silu", True, False), (16, 64, None, False, False), (13, 76, "gelu", False, True)],
)
def test_one_token_through_norm_matrix_and_activation(fused, bits, outputs, inputs, activation, gated, centred):
    weights = matrix(outputs, inputs, bits, bias=activation is not None)
    arguments = noise(1, inputs, scale=2, mean=0.5), weights, normaliser(inputs, centred), activation, gated
    assert_near(fused.linear(*arguments), PLAIN.linear(*map(wide, arguments)))


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_every_setting_adds_the_same_product(fused, bits):
    weights, x, before = matrix(5, 8256 * 4 // bits, bits), noise(1, 8256 * 4 // bits), noise(1, 5)
    PLAIN.add_linear(expected := wide(before), wide(x), wide(weights))
    for setting in matvec.settings(weights)[:: 5 if INTERPRETED else 1]:
        matvec.matvec(total := before.clone(), x, weights, None, None, False, True, fused.overlap, setting)
        assert_near(total, expected)


@pytest.mark.parametrize("bits", [8, 4, "Q6_K"])
def test_two_tokens_share_a_pass_over_the_weights(fused, bits):
    weights, x, total = matrix(10, 768, bits), noise(2, 768, mean=0.5), noise(2, 10)
    x[1] *= 50
    arguments = x, weights, normaliser(768), "silu", True
    assert_near(fused.linear(*arguments), PLAIN.linear(*map(wide, arguments)))
    PLAIN.add_linear(expected := wide(total), wide(x), wide(weights))
    fused.add_linear(total, x, weights)
    assert_near(total, expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_products_survive_huge_tiny_and_zero_inputs(fused, bits):
    weights, x = matrix(8, 1024, bits, bias=False), noise(1, 1024)
    x.view(32 // bits, -1)[:, :4] = 0  # all that one thread reads
    x[0, 9] = -3000
    for inputs in x, x * 2**-10:
        assert_near(fused.linear(inputs, weights), PLAIN.linear(wide(inputs), wide(weights)))


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_normalised_branch_is_added(fused, tokens):
    total, x, norm = noise(tokens, 2560), noise(tokens, 2560, scale=0.5), normaliser(2560)
    PLAIN.add_norm(expected := wide(total), wide(x), wide(norm))
    fused.add_norm(total, x, norm)
    assert_near(total, expected)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "activation", "gated"),
    [(3, 140, 1024, "silu", True), (33, 70, 1100, None, False), (130, 13, 76, "gelu", False)],
)
def test_many_tokens_through_norm_matrix_and_activation(fused, bits, tokens, outputs, inputs, activation, gated):
    weights = matrix(outputs, inputs, bits, bias=activation is not None)
    arguments = noise(tokens, inputs, scale=2, mean=0.5), weights, normaliser(inputs), activation, gated
    assert_near(fused.linear(*arguments), PLAIN.linear(*map(wide, arguments)), 3)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_product_in_parts_is_added_once_and_the_same_each_time(fused, bits):
    weights, x, before = matrix(72, 1024, bits), noise(17, 1024), noise(17, 72)
    PLAIN.add_linear(expected := wide(before), wide(x), wide(weights))
    totals = [before.clone() for _ in range(2 if INTERPRETED else 200)]
    for total in totals:
        fused.add_linear(total, x, weights)
    assert fused.chosen[f"72x1024/{bits}@32"]["split"] > 1
    assert_near(totals[0], expected)
    assert all(torch.equal(total, totals[0]) for total in totals)


@pytest.mark.parametrize("bits", [4, "Q4_K", "Q6_K"])
def test_a_matrix_that_occupies_the_card_is_read_in_wider_tiles(fused, bits):
    fused._multiprocessors = 1
    weights, x = matrix(72, 1024, bits), noise(5, 1024)
    assert_near(fused.linear(x, weights), PLAIN.linear(wide(x), wide(weights)), 3)
    assert [setting["block"] for setting in fused.chosen.values()] == [32]


@pytest.mark.parametrize("kinds", [["Q4_0"], ["Q5_1"], ["Q8_0"], ["Q4_K"], ["Q5_K"], ["Q6_K"], ["Q4_K", "Q6_K"]])
def test_ggufs_blocks_are_multiplied_and_looked_up(fused, kinds):
    inputs = 768 if "K" in kinds[0] else 736
    weights, norm = converted(kinds, 11, inputs, DEVICE)[0], normaliser(inputs)
    for tokens in (1, 5) if INTERPRETED else (1, 5, 40, 100, 300):
        x = noise(tokens, inputs, scale=2, mean=0.5)
        assert_near(fused.linear(x, weights, norm), PLAIN.linear(wide(x), weights, wide(norm)), 3)
    assert_near(fused.lookup(weights, slice(7, 9)), PLAIN.lookup(weights, slice(7, 9)))


@pytest.mark.parametrize("tokens", [1, 2])
def test_matrices_of_different_types_stand_side_by_side(fused, tokens):
    parts, x, norm = [matrix(16, 256, "Q4_K"), matrix(5, 256, 16)], noise(tokens, 256), normaliser(256)
    assert_near(fused.linears(x, parts, norm), PLAIN.linears(wide(x), list(map(wide, parts)), wide(norm)), 3)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_rows_are_looked_up(fused, bits):
    weights, ids = matrix(5, 4200, bits), torch.tensor([4, 0, 4], dtype=torch.int32, device=DEVICE)
    assert_near(fused.lookup(weights, ids), PLAIN.lookup(weights, ids))


@pytest.mark.parametrize(
    ("activation", "gated"), [("gelu", True), ("gelu_tanh", True), ("quick_gelu", False), ("silu", True)]
)
def test_activations(fused, activation, gated):
    x = noise(3, 2100, scale=2)
    assert_near(fused.activate(x, activation, gated), PLAIN.activate(wide(x), activation, gated))


@pytest.mark.parametrize("resample", FusedOps.filters, ids=lambda resample: resample.name)
@pytest.mark.parametrize(("old", "new"), [((9, 14), (23, 5)), ((50, 2), (7, 3))])
def test_a_resized_picture_has_the_pixels_of_pillow(fused, resample, old, new):
    source = np.random.default_rng(0).integers(0, 256, (old[1], old[0], 3), np.uint8)
    resized = fused.resize(torch.tensor(source, device=DEVICE), *new, resample)
    np.testing.assert_array_equal(
        resized.cpu(), Image.fromarray(source).resize((new[0], old[1]), resample).resize(new, resample)
    )


def rope_table(tokens, frequencies):
    angles = torch.rand(tokens, frequencies, device=DEVICE) * 6
    return torch.stack([angles.cos(), angles.sin()], 1)


def page_tables(sequences):
    """Of 8 pages each, in no order."""
    return (1 + torch.randperm(8 * sequences, dtype=torch.int32)).view(sequences, 8).to(DEVICE)


def slots_of(pages, positions):
    return pages[positions // PAGE] * PAGE + positions % PAGE


def rows_at(positions, pages, frequencies=1, **header):
    row_format = RowFormat((frequencies, frequencies), 8)
    records = np.zeros(len(positions), row_format.dtype)
    records["pages"] = pages.cpu()
    records["rotary"] = rope_table(2 * len(positions), frequencies).view(len(positions), -1).cpu()
    header |= {"position": positions, "slot": list(map(slots_of, records["pages"], positions))}
    for name, values in header.items():
        records["header"][name] = values
    return row_format.rows(torch.tensor(records.view(np.int32).reshape(len(positions), -1), device=DEVICE), 8)


def test_rows_start_from_given_and_from_drawn_tokens(fused):
    given, found = rows_at([70, 3, 9], page_tables(3), token=[-2, 41, -1]), []
    staged = given.records.cpu() if INTERPRETED else given.records.cpu().pin_memory()
    for ops in fused, PLAIN:
        rows, history = rows_at([0, 0, 0], page_tables(3)), given.records.new_zeros(25, PAGE)
        assert ops.start_rows(rows, staged, history.new_tensor([7, 8]), history).tolist() == [8, 41, 7]
        assert torch.equal(rows.records, given.records)
        found.append(history)
    assert torch.equal(*found) and found[0].view(-1)[given.slots].tolist() == [8, 41, 7]


def test_penalties_count_the_prompt_and_the_answer_of_each_row(fused):
    settings = {"repetition_penalty": [1.3, 1], "presence_penalty": [0.5, 0], "frequency_penalty": [0.25, -0.5]}
    rows = rows_at([150, 64], page_tables(2), prompt_length=[100, 3], **settings)
    history, logits = torch.randint(-1, 99, (17, PAGE), dtype=torch.int32).to(DEVICE), noise(2, 1100).float()
    torch.testing.assert_close(fused.penalize(logits, rows, history), PLAIN.penalize(logits, rows, history))


def test_drawing_from_the_top_k_equals_sorting_all(fused):
    logits = noise(9, 3000).float().clamp(max=3.9)
    logits[:, [5, 6, 2999]] = 4.0
    logits[8, 7:] = -torch.inf
    settings = {"top_k": [1, 7, 7, 7, 20, 20, 20, 20, 20], "top_p": [1] * 4 + [0.8] * 4 + [1], "temperature": 0.9}
    rows = rows_at([0] * 9, page_tables(9), uniform=[0.9, 0, 0.5, 0.999, 0.1, 0.4, 0.8, 0.999, 1], **settings)
    drawn, expected = rows.positions.new_full((9,), -1), rows.positions.new_full((9,), -2)
    fused.draw_top_k(drawn, logits, rows)
    PLAIN.draw(expected, logits, rows)
    assert drawn.tolist() == expected.tolist() and drawn[0] == 5 and drawn[8] < 7


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
def test_a_draw_from_broken_logits_stays_in_the_vocabulary(fused, value):
    rows = rows_at([0], page_tables(1), top_k=2, temperature=1, top_p=1)
    fused.draw_top_k(drawn := rows.positions.new_full((1,), -1), torch.full((1, 3000), value, device=DEVICE), rows)
    assert 0 <= drawn.item() < 3000


HEADS = {
    "plain": lambda: (Heads(2, 2, 32), 16),
    "grouped, normed by head": lambda: (Heads(6, 2, 64, normaliser(64), normaliser(64), normaliser(64)), 32),
    "96 wide, partly rotated, normed across heads": lambda: (Heads(10, 1, 96, normaliser(960), normaliser(96)), 36),
    "layer norms": lambda: (Heads(3, 3, 24, normaliser(24, True), normaliser(72, True)), 12),
}


def qkv_of(heads, tokens):
    return noise(tokens, (heads.queries + 2 * heads.keys) * heads.size, mean=0.2)


def cache_of(heads, pages, lengths):
    """With values that are not numbers after each sequence's end."""
    cache = noise(1 + pages.numel(), 2, heads.keys, PAGE, heads.size)
    for table, length in zip(pages, lengths, strict=True):
        slots = slots_of(table, torch.arange(length, 8 * PAGE, device=DEVICE))
        cache[slots // PAGE, :, :, slots % PAGE] = torch.nan
    return cache


def assert_attends_alike(fused, operation, qkv, heads, cache, batch):
    expected = getattr(PLAIN, operation)(wide(qkv), wide(heads), expected_cache := wide(cache), batch)
    assert_near(getattr(fused, operation)(qkv, heads, cache, batch), expected)
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_near(cache.nan_to_num(), expected_cache.nan_to_num())


@pytest.mark.parametrize(("name", "rotated"), [*((name, True) for name in HEADS), ("grouped, normed by head", False)])
def test_heads_are_normalised_and_rotated(fused, name, rotated):
    heads, frequencies = HEADS[name]()
    qkv, rotary = qkv_of(heads, 3), rope_table(3, frequencies) if rotated else None
    for pair in zip(fused.rope(qkv, heads, rotary), PLAIN.rope(wide(qkv), wide(heads), rotary), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(("size", "tokens"), [(64, 128), (72, 75)])
def test_attention_stays_within_each_tile(fused, size, tokens):
    heads = Heads(2, 2, size)
    qkv = fused.rope(qkv_of(heads, 2 * tokens), heads, None)
    assert_near(fused.attend_tiles(*qkv, heads, 2), PLAIN.attend_tiles(*map(wide, qkv), heads, 2))


@pytest.mark.parametrize(
    ("size", "runs", "bidirectional", "window"),
    [
        (64, [(0, 70), (63, 64)], range(0), None),
        (96, [(10, 80)], range(20, 75), None),
        (256, [(50, 120)], range(60, 90), 20),
        (512, [(30, 50)], range(0), None),
        (96, [(260, 330), (0, 2)], range(0), 200),
    ],
)
def test_prefill_attends_over_the_pages_of_each_sequence(fused, size, runs, bidirectional, window):
    heads, pages = Heads(2, 1, size, window=window, bidirectional=True), page_tables(len(runs))
    positions = [torch.arange(*run, dtype=torch.int32, device=DEVICE) for run in runs]
    extents = [(sum(map(len, positions[:index])), stop - start, stop) for index, (start, stop) in enumerate(runs)]
    until, slots = torch.cat(positions), torch.cat(list(map(slots_of, pages, positions)))
    until[(until >= bidirectional.start) & (until < bidirectional.stop)] = bidirectional.stop - 1
    rotary = (rope_table(len(until), 16),) * 2
    spans = Spans(extents, until.new_tensor(extents), torch.cat(positions), slots, None, rotary, pages, until)
    cache = cache_of(heads, pages, [start for start, _ in runs])
    assert_attends_alike(fused, "attend_spans", qkv_of(heads, len(until)), heads, cache, spans)


@pytest.mark.parametrize(
    ("name", "position", "window"),
    [*zip(HEADS, [0, 500, 64, 9], [None] * 4, strict=True), ("plain", 20, 40), ("plain", 300, 33), ("plain", 300, 130)],
)
def test_a_lone_token_attends_over_its_pages(fused, name, position, window):
    (heads, frequencies), pages = HEADS[name](), page_tables(1)
    heads, rows = replace(heads, window=window), rows_at([position], pages, frequencies)
    fused.chosen[f"attention {heads.keys}x{heads.size}"] = decode_attention.settings_for_one()[0] | {"parts": 4}
    assert_attends_alike(fused, "attend_rows", qkv_of(heads, 1), heads, cache_of(heads, pages, [position]), rows)


@pytest.mark.parametrize(("parts", "window"), [(1, None), (4, None), (2, 70)])
def test_rows_attend_over_their_own_pages_and_drafts_over_those_before(fused, parts, window):
    (heads, frequencies), pages = HEADS["grouped, normed by head"](), page_tables(2)
    heads, rows = replace(heads, window=window), rows_at([0, 191, 192], pages[[0, 1, 1]], frequencies)
    fused.chosen["attention 2x64@3"] = decode_attention.settings_for_rows(heads, 3, 8)[0] | {"parts": parts}
    assert_attends_alike(fused, "attend_rows", qkv_of(heads, 3), heads, cache_of(heads, pages, [0, 191]), rows)


def test_a_layer_that_shares_a_cache_only_reads_it(fused):
    heads, pages = Heads(2, 1, 512, normaliser(512), stores=False), page_tables(1)
    rows = rows_at([70], pages, 256)
    assert_attends_alike(fused, "attend_rows", noise(1, 1024), heads, cache_of(heads, pages, [71]), rows)


@pytest.mark.parametrize("head", [0, 100])
def test_a_slice_of_wider_rows_is_gated(fused, head):
    arguments = noise(3, 1100), noise(3, 2000)[:, -1100:], "sigmoid", normaliser(head) if head else None
    assert_near(fused.gate(*arguments), PLAIN.gate(*map(wide, arguments)))


@pytest.mark.parametrize("scaled", [False, True])
def test_the_best_experts_are_chosen_and_their_outputs_summed(fused, scaled):
    scores = (torch.rand(2, 100).argsort() / 16 - torch.tensor([[3], [9]])).to(DEVICE, DTYPE)
    scale, others = (noise(100), ()) if scaled else (None, (noise(2, 300), noise(2, 1)))
    (shares, chosen), expected = fused.route(scores, 6, scale), PLAIN.route(wide(scores), 6, wide(scale))
    assert torch.equal(chosen, expected[1])
    total, outputs = noise(2, 300), noise(2, 6, 300)
    PLAIN.add_mixture(summed := wide(total), wide(outputs), expected[0], *map(wide, others))
    fused.add_mixture(total, outputs, shares, *others)
    assert_near(total, summed)


@pytest.mark.parametrize(("tokens", "bits"), [(1, "Q5_1"), (20, 16), (20, "Q8_0"), (70, 4)])
def test_each_token_goes_through_its_own_experts(fused, tokens, bits):
    up, down = matrix(4 * 2 * 32, 32, bits, bias=False), matrix(4 * 32, 32, bits, bias=False)
    chosen = (1 + torch.rand(tokens, 3).argsort()[:, :2]).contiguous().to(DEVICE)
    arguments = noise(tokens, 32), normaliser(32), chosen, up, down, "silu"
    assert_near(fused.experts(*arguments), PLAIN.experts(*map(wide, arguments)), 4)


@pytest.mark.parametrize("prefill", [False, True])
def test_the_delta_rule_reads_one_state_and_writes_another(fused, prefill):
    channels = 2 * 24 + 2 * 12
    rule = DeltaRule(1, 2, 24, 12, noise(4, channels).float(), -noise(2).float().exp(), noise(2).float())
    batch = rows_at([5, 9], page_tables(2), old_state=[0, 3], new_state=[2, 1])
    if prefill:
        extents = [(0, 2, 2), (2, 7, 9)]
        batch = Spans(extents, batch.slots.new_tensor(extents), None, None, batch.states.contiguous(), None, None, None)
    qkvz, ba = noise(9 if prefill else 2, channels + 24), noise(9 if prefill else 2, 4)
    expected_states = (states := noise(4, 3 * channels + 2 * 12 * 24).float()).clone()
    expected = PLAIN.delta_rule(wide(qkvz), wide(ba), rule, expected_states, batch)
    assert_near(fused.delta_rule(qkvz, ba, rule, states, batch), expected)
    torch.testing.assert_close(states, expected_states, rtol=1e-4, atol=1e-4)
