"""Speaks a recording through LiveKit's and Pipecat's services, with only their URLs changed.

Run in a venv that has them: `agents.py URL KEY SAMPLES LAST_WORD`. It prints what each heard, as JSON.
"""

import asyncio
import json
import sys
from pathlib import Path


def loopback_only(event, arguments):
    if event == "socket.getaddrinfo":
        assert arguments[0] == "127.0.0.1", f"a client looked up {arguments[0]}"
    elif event in ("socket.connect", "socket.sendto"):
        assert arguments[1][0] == "127.0.0.1", f"a client tried to reach {arguments[1]}"


sys.addaudithook(loopback_only)
URL, KEY, PATH, LAST_WORD = sys.argv[1:]
SAMPLES = Path(PATH).read_bytes()
CHUNKS = [SAMPLES[at : at + 3200] for at in range(0, len(SAMPLES), 3200)]
SILENCE = [bytes(3200)] * 15


async def livekit():
    import aiohttp
    from livekit import rtc
    from livekit.agents import APIConnectOptions
    from livekit.agents.utils import http_context
    from livekit.plugins import deepgram, openai

    once = APIConnectOptions(max_retry=0)
    frames = [rtc.AudioFrame(chunk, 16000, 1, len(chunk) // 2) for chunk in CHUNKS + SILENCE]

    async def recognize(service):
        return {"text": (await service.recognize(frames, conn_options=once)).alternatives[0].text}

    async def stream(service):
        """Until the service has both given the last word and seen the turn end."""
        texts, turns = [], []
        async with service.stream(conn_options=once) as events:
            for frame in frames:
                events.push_frame(frame)
            async for event in events:
                if event.type.value == "final_transcript":
                    texts.append(event.alternatives[0].text)
                elif event.type.value.endswith("_of_speech"):
                    turns.append(event.type.value)
                if finished(texts) and turns[-1] == "end_of_speech":
                    break
        return {"text": " ".join(texts), "turns": turns}

    async with http_context.open(), aiohttp.ClientSession() as http:
        listen = {"base_url": f"{URL}/v1/listen", "api_key": KEY, "http_session": http}
        audio = {"base_url": f"{URL}/v1", "api_key": KEY}
        return {
            "livekit deepgram live": await stream(deepgram.STT(**listen)),
            "livekit deepgram file": await recognize(deepgram.STT(**listen)),
            "livekit openai live": await stream(openai.STT(use_realtime=True, **audio)),
            "livekit openai file": await recognize(openai.STT(**audio)),
        }


async def pipecat():
    from pipecat.frames import frames
    from pipecat.pipeline.pipeline import Pipeline
    from pipecat.pipeline.worker import PipelineParams, PipelineWorker
    from pipecat.processors.frame_processor import FrameDirection
    from pipecat.services.deepgram.stt import DeepgramSTTService
    from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
    from pipecat.tests.utils import QueuedFrameProcessor
    from pipecat.workers.runner import WorkerRunner

    async def speak(service, ready=lambda: True, silence=()):
        heard = asyncio.Queue()
        source = QueuedFrameProcessor(queue=heard, queue_direction=FrameDirection.UPSTREAM)
        sink = QueuedFrameProcessor(
            queue=heard, queue_direction=FrameDirection.DOWNSTREAM, ignore_start=False
        )
        params = PipelineParams(audio_in_sample_rate=16000)
        worker = PipelineWorker(Pipeline([source, service, sink]), enable_rtvi=False, params=params)
        runner = WorkerRunner()
        await runner.add_workers(worker)
        running = asyncio.create_task(runner.run())
        await heard.get()
        while not ready():
            await asyncio.sleep(0.01)
        audio = [frames.InputAudioRawFrame(chunk, 16000, 1) for chunk in [*CHUNKS, *silence]]
        await worker.queue_frames(
            [frames.VADUserStartedSpeakingFrame(), *audio, frames.VADUserStoppedSpeakingFrame()]
        )
        texts = []
        while not finished(texts):
            frame = await heard.get()
            assert not isinstance(frame, frames.ErrorFrame), frame
            if isinstance(frame, frames.TranscriptionFrame):
                texts.append(frame.text)
        await worker.queue_frame(frames.EndFrame())
        await running
        return {"text": " ".join(texts)}

    async def realtime(silence=(), **more):
        service = OpenAIRealtimeSTTService(base_url=f"ws{URL[4:]}/v1/realtime", api_key=KEY, **more)
        # It sends audio at once, and its settings only when greeted. A microphone would not outrun that.
        return await speak(service, lambda: service._session_ready, silence)

    terms = DeepgramSTTService.Settings(keyterm=["harbour"])
    return {
        "pipecat deepgram live": await speak(DeepgramSTTService(base_url=URL, api_key=KEY, settings=terms)),
        "pipecat openai live": await realtime(),
        "pipecat openai server_vad": await realtime(SILENCE, turn_detection={"type": "server_vad"}),
        "pipecat openai file": await speak(OpenAISTTService(base_url=f"{URL}/v1", api_key=KEY)),
    }


def finished(texts):
    return bool(texts) and LAST_WORD in texts[-1].lower()


async def main():
    async with asyncio.timeout(200):
        print(json.dumps(await livekit() | await pipecat()))


asyncio.run(main())
