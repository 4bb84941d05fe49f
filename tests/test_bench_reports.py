import json
import re
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[1] / "bench"


def run(script, *arguments):
    done = subprocess.run([sys.executable, BENCH / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_benchmark_fills_its_table_and_the_chart(tmp_path):
    results, page = tmp_path / "ops.json", tmp_path / "page.md"
    run("bench_ops.py", "--tiny", "--no-compile", "--device", "cpu", "--only", "window F1", "--json", results)
    page.write_text("above\n<!-- ops -->\nstale\n<!-- end -->\nbelow\n")
    run("report.py", results, "--page", page)
    text, row = page.read_text("utf-8"), json.loads(results.read_text())["rows"][1]
    assert re.fullmatch(r"above\n<!-- ops -->\n.+\n\n(\|.+\|\n){4}<!-- end -->\nbelow\n", text)
    assert f"{row['forms']['torch']['ratio']:.2f}x torch" in text.splitlines()[-3]
    assert page.with_suffix(".png").stat().st_size


def test_the_gpu_path_moves_fewer_bytes_than_the_literal_network():
    counts = re.findall(r"([\d.]+) GB against ([\d.]+)", run("count_traffic.py", "--only", "decoder"))
    assert len(counts) == 4
    assert all(0 < float(ours) < float(literal) for ours, literal in counts)
