"""Transcribe several files at once, with no server to start.

python examples/transcribe_files.py talk.mp3 interview.mkv
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import streamproc
from streamproc.media import audio


def transcribe(client, stream_id, path):
    # A long latency gives Whisper more context, and lets one file's windows share batches.
    with client.session("speech", stream_id, options={"latency": 28, "interim": False}) as session:
        segments = [segment for result in session.map(audio(path, chunk=4)) for segment in result["final"]]
    # Closing the session returns whatever was said last.
    return segments + session.final["final"]


def main():
    parser = argparse.ArgumentParser(description="Transcribe several files at once.")
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    args = parser.parse_args()

    with streamproc.local("speech", settings={"model": args.model}) as client, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(transcribe, client, f"file-{n}", path) for n, path in enumerate(args.paths)]
        for path, future in zip(args.paths, futures, strict=True):
            print(path)
            try:
                for segment in future.result():
                    print(f"{segment['start']:8.1f} s  {segment['text']}")
            except streamproc.Error as error:
                print(f"  failed: {error}")


if __name__ == "__main__":
    main()
