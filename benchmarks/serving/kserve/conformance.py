"""Send the same requests to Triton and to streamproc, with Triton's own clients, and show where they differ.

Both serve the voice detector of examples/from_triton. Exits with 1 on a difference that is not meant.
"""

import itertools
import queue
import shutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.serving import venvs
from benchmarks.serving.kserve import servers

EXAMPLE = venvs.ROOT / "examples" / "from_triton"
#: A rising tone, to which the model's answer depends on what it has heard.
CHUNKS = np.sin(np.arange(512 * 6) ** 2 / 2e4).astype(np.float32).reshape(-1, 1, 512) / 2
#: docs/migrating.md explains these.
INTENDED = {"a second start", "metadata's shapes"}
IDS = itertools.count(1)


class Probe:
    """One of the two clients, on one of the two servers."""

    def __init__(self, api: Any, port: int) -> None:
        self.api, self.client = api, api.InferenceServerClient(f"127.0.0.1:{port}")

    def tensor(self, array: Any, name: str = "AUDIO", **how: Any) -> Any:
        tensor = self.api.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array, **how)
        return tensor

    def infer(
        self, id: Any, inputs: Any, start: bool = False, end: bool = False, model: str = "voice", **more: Any
    ) -> Any:
        inputs = inputs if isinstance(inputs, list) else [self.tensor(inputs)]
        try:
            return speech(
                self.client.infer(
                    model, inputs, sequence_id=id, sequence_start=start, sequence_end=end, **more
                )
            )
        except InferenceServerException as error:
            return str(error.status()).removeprefix("StatusCode.")

    def sequence(self, id: Any, **more: Any) -> list[Any]:
        return [self.infer(id, chunk, n == 0, n == len(CHUNKS) - 1, **more) for n, chunk in enumerate(CHUNKS)]

    def in_the_middle(self, inputs: Any, **more: Any) -> list[Any]:
        """The answer to a request between two good ones, and what the sequence then goes on with."""
        self.infer(id := next(IDS), CHUNKS[0], start=True)
        return [self.infer(id, inputs, **more), self.infer(id, CHUNKS[2], end=True)]

    def metadata(self) -> Any:
        return self.client.get_model_metadata(
            "voice", **{"as_json": True} if self.api is tritonclient.grpc else {}
        )


def speech(result: Any) -> Any:
    output = result.as_numpy("SPEECH")
    return f"{output.dtype}{list(output.shape)} {output.item():.4f}"


def interleaved(probe: Probe) -> Any:
    ids = next(IDS), next(IDS)
    return [
        probe.infer(id, chunk * gain, n == 0, n == 5)
        for n, chunk in enumerate(CHUNKS)
        for gain, id in enumerate(ids, 1)
    ]


def in_json(probe: Probe) -> Any:
    outputs = [probe.api.InferRequestedOutput("SPEECH", binary_data=False)]
    return probe.in_the_middle([probe.tensor(CHUNKS[1], binary_data=False)], outputs=outputs)


def repeated_fields(probe: Probe) -> Any:
    result = probe.client.infer(
        "voice",
        [probe.tensor(CHUNKS[0])],
        request_id="r",
        sequence_id=9999,
        sequence_start=True,
        sequence_end=True,
    )
    response = result.get_response(**{"as_json": True} if probe.api is tritonclient.grpc else {})
    return {name: response.get(name) for name in ("id", "model_name", "model_version", "parameters")}


def streamed(probe: Probe) -> Any:
    """Two sequences are sent without waiting, and one request of each has no start before it."""
    answers: queue.Queue[Any] = queue.Queue()
    probe.client.start_stream(lambda result, error: answers.put((result, error)))
    ids = next(IDS), next(IDS)
    for n, id in itertools.product(range(-1, len(CHUNKS)), ids):
        marks = {"sequence_id": id, "sequence_start": n == 0, "sequence_end": n == len(CHUNKS) - 1}
        probe.client.async_stream_infer(
            "voice", [probe.tensor(CHUNKS[n])], request_id=f"{id - ids[0]}.{n}", **marks
        )
    got = [answers.get(timeout=30) for _ in range(2 * len(CHUNKS) + 2)]
    probe.client.stop_stream()
    results = sorted((result.get_response().id, speech(result)) for result, error in got if not error)
    return results, sum(error is not None for _, error in got)


def refusal(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except InferenceServerException as error:
        return str(error.status()).removeprefix("StatusCode.")


BOTH: dict[str, Callable[[Probe], Any]] = {
    "health": lambda p: [
        p.client.is_server_live(),
        p.client.is_server_ready(),
        p.client.is_model_ready("voice", "1"),
    ],
    "readiness of no such model": lambda p: refusal(lambda: p.client.is_model_ready("other")),
    "metadata": lambda p: [
        p.metadata()["versions"],
        *((each["name"], each["datatype"]) for each in p.metadata()["inputs"] + p.metadata()["outputs"]),
    ],
    "metadata's shapes": lambda p: p.metadata()["inputs"][0]["shape"],
    "metadata of no such model": lambda p: refusal(lambda: p.client.get_model_metadata("other")),
    "a sequence": lambda p: p.sequence(next(IDS)),
    "version 1": lambda p: p.sequence(next(IDS), model_version="1"),
    "compressed": lambda p: p.sequence(
        next(IDS), **{"request_" * (p.api is tritonclient.http) + "compression_algorithm": "gzip"}
    ),
    "two sequences in turns": interleaved,
    "the fields that a response repeats": repeated_fields,
    "one request that starts and ends": lambda p: p.infer(next(IDS), CHUNKS[0], True, True),
    "an ID used again after its end": lambda p: p.sequence(id := next(IDS)) + p.sequence(id),
    "a request after the end": lambda p: [
        p.infer(id := next(IDS), CHUNKS[0], True, True),
        p.infer(id, CHUNKS[1]),
    ],
    "no start": lambda p: p.infer(next(IDS), CHUNKS[0]),
    "an end with no start": lambda p: p.infer(next(IDS), CHUNKS[0], end=True),
    "a second start": lambda p: p.in_the_middle(CHUNKS[1], start=True),
    "no sequence ID": lambda p: p.infer(0, CHUNKS[0]),
    "a text as ID": lambda p: p.sequence(f"call-{next(IDS)}"),
    "no such model": lambda p: p.in_the_middle(CHUNKS[1], model="other"),
    "no such version": lambda p: p.in_the_middle(CHUNKS[1], model_version="2"),
    "a wrong shape": lambda p: p.in_the_middle(CHUNKS[1][:, :100]),
    "no batch dimension": lambda p: p.in_the_middle(CHUNKS[1][0]),
    "a batch of two": lambda p: p.in_the_middle(CHUNKS[1:3, 0]),
    "a wrong datatype": lambda p: p.in_the_middle(CHUNKS[1].astype(np.float64)),
    "a wrong input's name": lambda p: p.in_the_middle([p.tensor(CHUNKS[1], "SOUND")]),
    "no inputs": lambda p: p.in_the_middle([]),
    "a wrong output's name": lambda p: p.in_the_middle(
        CHUNKS[1], outputs=[p.api.InferRequestedOutput("OTHER")]
    ),
    "too few bytes": lambda p: p.in_the_middle([p.tensor(CHUNKS[1][:, :100]).set_shape([1, 512])]),
    "a wrong shape with an end": lambda p: p.in_the_middle(CHUNKS[1][:, :100], end=True),
}
CASES = {"http": BOTH | {"JSON in and out": in_json}, "grpc": BOTH | {"a stream": streamed}}


def main() -> None:
    answers: dict[tuple[str, str], list[Any]] = {}
    for command in (
        servers.triton_with(lambda models: shutil.copytree(EXAMPLE / "models", models)),
        servers.streamproc_with(f"voice={EXAMPLE / 'handler.py'}:Voice"),
    ):
        with servers.running(command) as (_, ports):
            for kind, cases in CASES.items():
                probe = Probe(getattr(tritonclient, kind), ports[kind])
                for case, run in cases.items():
                    answers.setdefault((kind, case), []).append(run(probe))
    different = {key: pair for key, pair in answers.items() if pair[0] != pair[1]}
    for (kind, case), (theirs, ours) in different.items():
        print(f"{kind}, {case}:\n    Triton:     {theirs}\n    streamproc: {ours}")
    print(f"{len(answers) - len(different)} of {len(answers)} cases agree")
    sys.exit(any(case not in INTENDED for _, case in different))


if __name__ == "__main__":
    main()
