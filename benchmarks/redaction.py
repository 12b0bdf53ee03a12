"""Measure redaction: CPU time on large and pathological text, and replacements in ordinary logs.

python -m benchmarks.redaction [--megabytes 1 10] [--logs DIRECTORY]
"""

import argparse
import time
from collections import Counter

from car_core.importers import read_path
from car_core.trace.personal_data import find_personal_data
from car_core.trace.redaction import Redactor
from car_core.trace.secrets import find_secret_spans

REPEATED_UNITS = (
    "The order A17 was shipped to 12 Main Street, and its tracking key is in the e-mail.\n",
    *("a", "4", "4111 ", "a@", "a@b.", "a.", "://a:", "://a:b@", "eyJ", "sk-", "xoxb-1-"),
    *("key=", "token ", "token:", 'token "', "token '", "token>", "password=x1y2z3 ", "curl "),
    *("cookie: ", "-----BEGIN PRIVATE KEY-----", "token:.", "token \\", "key ", "echo a|"),
)


def measure_cpu_time(text):
    start = time.process_time()
    Redactor(text).redact(text)
    return time.process_time() - start


def print_replacements(directory):
    """Print each distinct replaced value with its context, for review."""
    traces = read_path(directory).traces
    texts = {message.get("content") or "" for trace in traces for message in trace.messages}
    texts |= {
        call["function"]["arguments"]
        for trace in traces
        for message in trace.messages
        for call in message.get("tool_calls") or ()
    }
    contexts, personal_values = {}, set()
    for text in sorted(texts):
        for start, end in find_secret_spans(text):
            contexts.setdefault(text[start:end], text[max(start - 30, 0) : start])
        personal_values |= {(kind, value) for _, kind, value in find_personal_data(text)}
    for value, context in contexts.items():
        print(f"{context!r} -> {value[:50]!r}")
    print(f"{len(traces):,} runs, {sum(map(len, texts)) / 1e6:.1f} MB of distinct text")
    print(f"{len(contexts)} secrets, {dict(Counter(kind for kind, _ in personal_values))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--logs")
    arguments = parser.parse_args()
    if arguments.logs:
        print_replacements(arguments.logs)
    else:
        measure_cpu_time("a" * 40)  # imports the detectors
        for unit in REPEATED_UNITS:
            texts = (unit * int(size * 1e6 / len(unit)) for size in arguments.megabytes)
            print(
                f"{unit[:28]!r:32}", *(f"{measure_cpu_time(t):7.2f} s" for t in texts), flush=True
            )
