"""whisper-live on loopback, with one shared model and its batching on."""

import sys

from whisper_live.server import TranscriptionServer

folder, port = sys.argv[1:]
TranscriptionServer().run(
    "127.0.0.1",
    int(port),
    backend="faster_whisper",
    faster_whisper_custom_model_path=folder,
    single_model=True,
    max_clients=64,
    batch_enabled=True,
    # By default it turns clients away under load, which would leave their words unmeasured.
    batch_max_queue_wait_s=600,
    batch_max_admissions_per_s=1000,
)
