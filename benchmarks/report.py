"""Builds and opens the report of a long, made-up run: python -m benchmarks.report"""

import argparse
import json
import math
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from trunkline._util.files import COMPLETIONS, CONFIG, METRICS, REPORT, RUN_FORMAT
from trunkline.report.page import write_report

GROUPS, GROUP_SIZE, OTHER_METRICS, REPEATS = 8, 8, 40, 3
WORDS = "so the sum of both terms is 12 and we check that x < 7 holds for each case , then divide by 3 .".split()  # noqa: SIM905
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def make_run(folder: Path, steps: int, words: int) -> None:
    """Writes a made-up run with as many metrics as a GRPO run with three reward functions has."""
    draw = random.Random(0)
    options = {f"option_{number}": number for number in range(200)}
    (folder / CONFIG).write_text(json.dumps({"format": RUN_FORMAT, "max_steps": steps, "options": options}))
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(words // 2, words * 3 // 2))) for _ in range(256)]

    def tail(group: int) -> str:
        rewards = {"accuracy": draw.choice([0.0, 1.0]), "format": 1.0, "brevity": draw.random() / 10}
        line = {"group": group, "row": f"row {group}", "prompt": [{"role": "user", "content": texts[group][:400]}]}
        line |= {"completion": draw.choice(texts), "finish_reason": "stop", "reward": sum(rewards.values())}
        return json.dumps(line | {"rewards": rewards, "advantage": draw.gauss(0, 1)})[1:]

    rollouts = [[tail(row // GROUP_SIZE) for row in range(GROUPS * GROUP_SIZE)] for _ in range(16)]
    with (folder / METRICS).open("w") as metrics, (folder / COMPLETIONS).open("w") as completions:
        for step in range(1, steps + 1):
            done = 1 - math.exp(-3 * step / steps)
            means = {"reward": 1 + done, "reward_std": 0.5, "entropy": 1 - done / 2, "kl": done / 20, "loss": 0.01}
            means |= {"rewards/accuracy/mean": done, "rewards/format/mean": 0.9, "rewards/brevity/mean": 0.05}
            means |= {"completions/mean_length": words, "completions/clipped_ratio": 0.05, "grad_norm": 1}
            means |= {"time/sample": 5, "time/reward": 0.3, "time/reference": 1, "time/update": 3, "step_time": 9.3}
            means |= {f"other/metric_{number}": 1 for number in range(OTHER_METRICS)}
            means |= {"eval_reward": 0.9 + done} if step % 250 == 0 else {}
            line = {name: mean * draw.lognormvariate(0, 0.06) for name, mean in means.items()}
            metrics.write(json.dumps({"step": step} | line) + "\n")
            completions.writelines(f'{{"step": {step}, {rest}\n' for rest in draw.choice(rollouts))


def build(folder: Path) -> tuple[float, int]:
    """Builds the report, and returns the CPU seconds taken and the bytes read."""
    process = psutil.Process()
    start, read = time.process_time(), process.io_counters().read_chars
    write_report([folder], folder / REPORT)
    return time.process_time() - start, process.io_counters().read_chars - read


def load_seconds(page_file: Path) -> list[tuple[float, float]]:
    """Times the page from navigation until the charts are drawn, in wall-clock time and in the page's CPU time."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        seconds = []
        for _ in range(REPEATS):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            page.goto(page_file.as_uri())
            page.wait_for_selector(".plot .line", state="attached")
            painted = page.evaluate(PAINTED) / 1000
            spent = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
            seconds.append((painted, spent["TaskDuration"]))
            page.close()
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help="steps of 64 completions each")
    parser.add_argument("--words", type=int, default=800, help="words in a completion, on average")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_run(folder, options.steps, options.words)
        seconds, reads = zip(*(build(folder) for _ in range(REPEATS)), strict=True)
        sizes = {name: (folder / name).stat().st_size / 1e6 for name in (METRICS, COMPLETIONS, REPORT)}
        print(f"{options.steps:,} steps: " + ", ".join(f"{name} {size:,.1f} MB" for name, size in sizes.items()))
        print(f"Building: {statistics.median(seconds):.2f} s of CPU, {reads[-1] / 1e6:,.0f} MB read")
        wall, cpu = map(statistics.median, zip(*load_seconds(folder / REPORT), strict=True))
        print(f"Opening in Chromium: {wall:.2f} s, with {cpu:.2f} s of CPU on the page's thread")


if __name__ == "__main__":
    main()
