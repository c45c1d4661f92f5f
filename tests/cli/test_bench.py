import json
import subprocess
import sys

from tests.scripted.fixtures import vlmchat
from tests.tiny import tiny_folder
from vlmchat.families import open_family


def test_bench_asks_about_a_new_picture_each_round_and_follows_up(scripted):
    figures = json.loads(vlmchat("bench", "--rounds", 2, "--json").stdout)
    seen = scripted.seen()
    assert [len(entry["turns"]) for entry in seen] == [1, 3, 1, 3]
    assert seen[0]["pictures"] == seen[1]["pictures"] != seen[2]["pictures"]
    assert (
        figures["backend"] == "scripted" and figures["first_token_s"] > 0 and figures["memory_limit_tokens_per_s"] > 0
    )


def test_bench_sets_the_onnx_engine_beside_both_limits(tmp_path):
    (tmp_path / "threading.py").write_text("raise SystemExit('a file of the user was imported')")
    (tmp_path / "multiprocessing.py").write_text("raise SystemExit('a file of the user was imported')")
    command = [sys.executable, "-P", "-m", "vlmchat", "bench", "-m", tiny_folder("smolvlm"), "--backend", "onnx"]
    shown = subprocess.check_output([*command, "--rounds", "1"], cwd=tmp_path, text=True)
    assert "tokens/s" in shown
    assert "% of the speed that its arithmetic allows" in shown and "% of what this machine's memory allows" in shown


def test_a_sliding_window_bounds_what_a_token_reads():
    spec = open_family(tiny_folder("gemma3")).decoder
    whole = sum(not each.sliding_window for each in spec.attentions)
    assert 0 < whole < len(spec.blocks)
    sizes = spec.attentions[0]
    assert spec.seen_values(1001) - spec.seen_values(1000) == 2 * whole * sizes.kv_heads * sizes.head_dim
