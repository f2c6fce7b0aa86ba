"""The listening half of a voice assistant: one task sends audio while another reads what was said.

streamproc serve speech
python examples/voice_client.py question.wav
ffmpeg -loglevel error -f pulse -i default -f wav - | python examples/voice_client.py -
"""

import argparse
import asyncio
import uuid

import streamproc
from streamproc.media import audio


async def send(session, source):
    microphone = audio(source, chunk=0.1, realtime=True)
    while chunk := await asyncio.to_thread(next, microphone, None):
        await session.send(chunk)
    await session.end()


async def read(session):
    turn, shown = [], ""
    async for result in session.results():
        for segment in result["final"]:
            turn.append(segment["text"])
            # After a forced cut the speaker is still talking, so it is too early to answer.
            if segment["paused"]:
                print("heard:", *turn, flush=True)
                turn.clear()
        if result["interim"] and result["interim"] != shown:
            print("  ...", result["interim"], flush=True)
        shown = result["interim"]
    if turn:
        print("heard:", *turn)


async def main():
    parser = argparse.ArgumentParser(description="Stream a source to a speech server in real time.")
    parser.add_argument("source", help="a file, a URL, or - for standard input")
    parser.add_argument("--server", default="ws://127.0.0.1:8765")
    args = parser.parse_args()

    async with (
        streamproc.connect_async(args.server) as client,
        client.session("speech", f"voice-{uuid.uuid4().hex}") as session,
    ):
        await asyncio.gather(send(session, args.source), read(session))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except streamproc.Error as error:
        raise SystemExit(error) from None
