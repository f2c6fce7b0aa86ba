"""`streamproc copy-state`."""

import argparse
import contextlib
import os

from streamproc._children import STATE_DB, STATE_SECRET
from streamproc._engine.stores.backend import StoreError
from streamproc._engine.stores.signing import Signer
from streamproc._engine.stores.sqlite.folder import FILE_NAME, Folder, folder_path
from streamproc._extras import needs_extra
from streamproc._protocol import manifest
from streamproc._router.record import Record
from streamproc.errors import SetupError

HELP = "copy a state folder's sessions into a state database"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --state-dir of a server that has stopped")
    parser.add_argument(
        "url", nargs="?", metavar="URL", help="postgresql://... (default: STREAMPROC_STATE_DB)"
    )
    parser.epilog = f"The sessions are signed with {STATE_SECRET}. The folder keeps them too."


def run(args: argparse.Namespace) -> int:
    with needs_extra("postgres"):
        from streamproc._engine.stores.postgres import schema
        from streamproc._engine.stores.postgres.connection import PostgresConnection, parse_url
        from streamproc._engine.stores.postgres.table import PostgresTable

    if "://" in args.folder:
        raise SetupError("the folder comes first, and then the database's URL")
    if not ((path := folder_path(args.folder)) / FILE_NAME).is_file():
        raise SetupError(f"{path} is not a state folder: it has no {FILE_NAME}")
    if not (url := args.url or os.environ.get(STATE_DB)):
        raise SetupError("give the database's URL after the folder, or set STREAMPROC_STATE_DB")
    connection, signer = PostgresConnection(parse_url(url)), Signer()
    with contextlib.closing(Folder(path)) as folder, contextlib.closing(connection):
        uids, damaged = folder.uids(), []

        def read(uid: str) -> Record | None:
            if (record := folder.read(uid)) is not None:
                parts = folder.read_parts(uid, manifest.missing(record.snapshot, {}))
                if not manifest.missing(record.snapshot, parts):
                    return record._replace(parts=parts)
            damaged.append(uid)
            return None

        schema.set_up(connection)
        try:
            copied = PostgresTable(connection, signer, "").copy_in(filter(None, map(read, uids)))
        except StoreError as error:
            raise SetupError(f"the copy failed, and can be run again: {error.detail}") from None
    there = len(uids) - len(damaged) - copied
    print(f"copied {copied} session{'s' * (copied != 1)}{f'; {there} there already' if there else ''}")
    if damaged:
        raise SetupError(f"{len(damaged)} more could not be read, and stayed behind")
    return 0
