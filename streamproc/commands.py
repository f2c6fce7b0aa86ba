"""What a command of your own needs, as `track` and `transcribe` use it. docs/plug-ins.md has an example."""

from streamproc._cli.connection import add_client_arguments, open_client
from streamproc._cli.jobs import Job, run_jobs
from streamproc._cli.outputs import output_names, prepare_folder
from streamproc._cli.own_server import own_server
from streamproc._cli.screen import Screen
from streamproc._extras import needs_extra
from streamproc._source_names import shown

__all__ = [
    "Job",
    "Screen",
    "add_client_arguments",
    "needs_extra",
    "open_client",
    "output_names",
    "own_server",
    "prepare_folder",
    "run_jobs",
    "shown",
]
