"""examples/chat.py with its real model, against transformers' own `generate`."""

import pytest
import torch

import streamproc
from tests.servers import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]

CHAT, MODEL = f"{ROOT}/examples/chat.py:Chat", "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = {"max_tokens": 10}


@pytest.fixture(scope="module")
def reply():
    """transformers' greedy answer to the texts, which are the user's and the assistant's in turn."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def reply(*texts, max_tokens=SHORT["max_tokens"]):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return reply


def streamed(future):
    partials = list(future.partials())
    return "".join(each.data for each in partials if each.attempt == partials[-1].attempt)


def test_conversations_go_on_through_a_stop_a_kill_and_a_sleep(serve, reply):
    server = serve(f"chat={CHAT}", "--device=cpu", env={"OMP_NUM_THREADS": "1"})
    openings = ["Hi", "My name is Ada, and I live in Turin.", "Rivers run to the sea. " * 25 + "Where to?"]
    with streamproc.connect(server.url) as client:
        sessions = [client.session("chat", name, options=SHORT) for name in "abc"]
        histories = [[] for _ in openings]

        def turn(messages, meanwhile=lambda futures: None):
            futures = [session.submit(text) for session, text in zip(sessions, messages, strict=True)]
            meanwhile(futures)
            for history, text, future in zip(histories, messages, futures, strict=True):
                history += text, reply(*history, text)
                assert future.result() == history[-1]
            return futures

        assert [*map(streamed, turn(openings))] == [history[-1] for history in histories]
        (worker,) = client.status()["workers"]
        assert worker["batches"] < worker["items"]

        story = ["Tell me a very long story about a fox."]
        teller = client.session("chat", options={"max_tokens": 1000})
        next((future := teller.submit(story[0])).partials())
        future.stop()
        story.append(future.result())
        tokens = 1 + len(story[1].encode())  # a token has at least one byte
        assert (whole := reply(story[0], max_tokens=min(tokens, 1000))).startswith(story[1])
        assert whole != story[1] != ""

        turn(
            ["Name a colour.", "What is my name?", "Say it in Chinese."],
            lambda futures: (next(futures[0].partials()), server.kill_worker()),
        )
        story.append("Repeat the words that you just said.")
        future = teller.submit(story[-1])
        first = [each.data for each, _ in zip(future.partials(), range(10), strict=False)]
        future.stop()
        assert "".join(first) == reply(*story)
        teller.close()

        for session in sessions:
            session.detach()
        eventually(lambda: client.status()["handlers"]["chat"]["asleep"] == 3)
        sessions = [client.session("chat", session.id, adopt=True) for session in sessions]
        turn(["Another one.", "Where do I live?", "Thanks."])


def test_a_full_context_forgets_the_oldest_turns_and_refuses_what_can_never_fit(reply):
    texts = [
        "My name is Ada.",
        "Name a river.",
        "Name a longer one, and tell me which lands it runs through.",
    ]
    with (
        streamproc.local(CHAT, settings={"context": 90}, device="cpu") as client,
        client.session("chat", options=SHORT) as session,
    ):
        answers = list(session.map(texts[:2]))
        for frame in ("word " * 100, {"text": "Hi"}):
            with pytest.raises(streamproc.BadFrame):
                session.submit(frame).result()
        assert session.submit(texts[2]).result() == reply(texts[1], answers[1], texts[2])
