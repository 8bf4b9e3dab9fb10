"""The server's throughput beside that of `ask`, and how it stands up to many unruly clients.

    PYTHONPATH=. python benchmarks/serving.py throughput DETECTOR QUESTIONS
    PYTHONPATH=. python benchmarks/serving.py endurance

The server is the real command, in a process of its own, and the clients share its cores.
`endurance` makes a detector for a tiny random model.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from probestack import Detector
from probestack.config.data import DataConfig
from probestack.data.questions import read_questions
from probestack.detector.export import export_detector
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.serving import CHAT, Served, user
from tests.support.stores import extract_here, labelled_questions
from tests.support.tiny import save_tiny_model

BAD_BODIES = [
    (b'{"messages": [', 400),
    (b'{"user": "\\ud800"}', 400),
    (b"[" * 100_000, 400),
    (json.dumps({"messages": user("Why?"), "temperature": 1}).encode(), 400),
    (json.dumps({"messages": user("x" * 3000)}).encode(), 400),
    (b" " * 2**21, 413),
]
KINDS = {"whole": 35, "streamed": 25, "score": 20, "bad": 10, "leaves": 8, "half-sent": 2}


@contextmanager
def served_by_the_command(detector: Path, *flags: str) -> Iterator[tuple[Served, psutil.Process]]:
    command = [sys.executable, "-m", "probestack", "serve", detector, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        with ThreadPoolExecutor(1) as reader:
            try:
                line = next(line for line in process.stderr if line.startswith("Serving at"))
                log = reader.submit(process.stderr.read)
                yield Served(int(re.search(r":(\d+)/v1", line)[1])), psutil.Process(process.pid)
            finally:
                process.terminate()
        print(f"The server ended with status {process.wait()}, and logged {log.result()!r}.")


def ask_server(port: int, questions: list[str], n_clients: int) -> list[tuple[str, float]]:
    """Have each client send the next question as soon as it has its answer."""
    pending, found = enumerate(questions), {}

    def one_client(_: int) -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for number, question in pending:
                connection.request("POST", CHAT, json.dumps({"messages": user(question)}).encode())
                (choice,) = json.load(connection.getresponse())["choices"]
                found[number] = choice["message"]["content"], choice["hallucination"]["probability"]

    with ThreadPoolExecutor(n_clients) as clients:
        list(clients.map(one_client, range(n_clients)))
    return [found[number] for number in range(len(questions))]


def throughput(given: argparse.Namespace) -> None:
    rows = read_questions(DataConfig(path=given.questions)).rows
    questions, detector = (
        rows["question"].head(given.limit).to_list(),
        Detector.load(given.detector, dtype=given.dtype),
    )
    with served_by_the_command(given.detector, "--dtype", given.dtype) as (served, server):
        sides = {
            "ask": (
                lambda some: detector.ask(some)["response", "probability"].rows(),
                psutil.Process(),
            ),
            "serve": (
                lambda some: ask_server(served.port, some, given.clients),
                server,
            ),
        }
        found, seconds, cpu = {}, Counter(), Counter()
        for ask, _ in sides.values():
            ask(questions[-8:])
        for name in [*sides] * given.rounds:
            ask, process = sides[name]
            start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
            found[name] = ask(questions)
            seconds[name] += time.perf_counter() - start
            cpu[name] += sum(process.cpu_times()[:2]) - cpu_start
    for name in sides:
        rate = given.rounds * len(questions) / seconds[name]
        print(f"{name}: {rate:.1f} questions a second, {cpu[name]:.1f} s of its process's CPU time")
    print(
        f"{given.clients} clients get {seconds['ask'] / seconds['serve']:.0%} of ask's throughput."
    )
    gaps = [abs(a[1] - b[1]) for a, b in zip(*found.values(), strict=True) if a[0] == b[0]]
    print(f"{len(gaps)} of {len(questions)} answers are equal, with scores within {max(gaps):.0e}.")


def tiny_detector(folder: Path) -> Path:
    model, store = save_tiny_model(folder / "model"), folder / "store"
    extract_here(model, labelled_questions(240), store, shots=1)
    train_probes(store, workers=1)
    export_detector(Snapshot.open(store), str(folder / "detector"))
    return folder / "detector"


def streamed(served: Served, body: dict) -> tuple[str, float]:
    connection = HTTPConnection("127.0.0.1", served.port, timeout=120)
    connection.request("POST", CHAT, json.dumps(body | {"stream": True}))
    *events, _ = connection.getresponse().read().decode().strip().split("\n\n")
    connection.close()
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return text, choices[-1]["hallucination"]["probability"]


def send_one(served: Served, expected: list[dict], number: int) -> tuple[str, bool]:
    """Send a request of a kind that is drawn at random, and say whether its reply was right."""
    draw = random.Random(number)
    (kind,), row = draw.choices(list(KINDS), KINDS.values()), draw.choice(expected)
    body = {"messages": user(row["question"])}
    match kind:
        case "whole":
            choice = served.send(CHAT, body)[1]["choices"][0]
            text, probability = choice["message"]["content"], choice["hallucination"]["probability"]
        case "streamed":
            text, probability = streamed(served, body)
        case "score":
            reply = served.send("/score", {"question": row["question"], "response": "abc"})[1]
            return kind, abs(reply["probability"] - row["score"]) < 1e-3
        case "bad":
            data, status = draw.choice(BAD_BODIES)
            return kind, served.send(CHAT, data)[0] == status
        case "leaves":
            is_streamed = draw.random() < 0.5
            with served.begin(
                CHAT, body | {"stream": is_streamed, "max_tokens": 500}
            ) as connection:
                connection.recv(1) if is_streamed else time.sleep(draw.random() / 50)
            return kind, True
        case _:
            with socket.create_connection(("127.0.0.1", served.port)) as connection:
                connection.sendall(
                    b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
                )
            return kind, True
    return kind, text == row["response"] and abs(probability - row["probability"]) < 1e-3


def endurance(given: argparse.Namespace) -> None:
    with TemporaryDirectory() as folder:
        detector = Detector.load(path := tiny_detector(Path(folder)))
        questions = [f"What is {n} times {n % 13}?" for n in range(200)]
        scores = detector.score(questions, ["abc"] * len(questions))
        expected = detector.ask(questions).with_columns(score=scores).to_dicts()
        outcomes = Counter()
        with (
            served_by_the_command(path) as (served, server),
            ThreadPoolExecutor(given.clients) as pool,
        ):
            for numbers in np.array_split(range(given.requests), 10):
                outcomes.update(pool.map(lambda n: send_one(served, expected, n), numbers.tolist()))
                served.wait_for_queue(0)
                megabytes, n_files = server.memory_info().rss / 1e6, server.num_fds()
                print(f"{outcomes.total():,} requests: {megabytes:.0f} MB, {n_files} open files")
    for kind in KINDS:
        print(f"{kind}: {outcomes[kind, True]:,} as expected, {outcomes[kind, False]:,} not")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    commands = parser.add_subparsers(required=True)
    timed, long = commands.add_parser("throughput"), commands.add_parser("endurance")
    timed.add_argument("detector", type=Path)
    timed.add_argument("questions")
    timed.add_argument("--limit", type=int, default=512, help="the number of questions")
    timed.add_argument("--dtype", default="float32", help="in 16 bits, the batch changes answers")
    timed.add_argument("--rounds", type=int, default=2)
    timed.set_defaults(run=throughput)
    long.add_argument("--requests", type=int, default=10_000)
    long.set_defaults(run=endurance)
    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
