"""The rules of the shared store, for Postgres and for the simulation's model of it."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamproc._engine.stores.backend import LARGE_BYTES, Change, NoOwner, SleeperQuery, Wake
from streamproc._engine.stores.signing import Signer
from streamproc._engine.stores.table import NotTaken, Query
from streamproc._protocol import manifest
from streamproc._router.record import Identity, Record, StreamName, Unsaved
from streamproc.errors import SetupError
from tests.servers import eventually
from tests.simulation import table as model

pytest.importorskip("psycopg")

from streamproc._engine.stores.postgres import schema
from streamproc._engine.stores.postgres.connection import PostgresConnection, parse_url
from streamproc._engine.stores.postgres.table import PostgresTable

NAME = StreamName("", "handler", "a\0'b é")
SNAPSHOTS = {"small": [b"one", b"two"], "large": [bytes(LARGE_BYTES), b"two"]}


@pytest.fixture
def real(database, stack):
    def make(id, secret="secret"):
        connection = PostgresConnection(parse_url(database))
        stack.callback(connection.close)
        schema.set_up(connection)
        return PostgresTable(connection, Signer(secret), id)

    return make


@pytest.fixture(params=["postgres", "model"])
def table(request):
    if request.param == "postgres":
        return request.getfixturevalue("real")
    database = model.Database(time.monotonic)
    return lambda id: model.Table(database, id)


def identity(uid="uid", name=NAME, token=None):
    return Identity(name, uid, token or f"token of {uid}", b"nonce", False, b"\x80", False)


def change(position, epoch=1, snapshot=(b"state",), last=b"", **fields):
    record = Record(identity(**fields), position, 0, [b"outcome"], list(snapshot), epoch, last)
    return Change(record.identity.uid, epoch, record)


def row(table, token=None):
    return table.find([Query(NAME, token)])[0]


def take(table, token=None):
    return table.take([row(table, token)])[0]


def begin(table, **fields):
    assert table.reserve([identity()]) == [True]
    saved = change(5, **fields)
    assert table.write([saved]) == set()
    return saved.to


def in_parts(position, listed, new, epoch=1):
    snapshot = [manifest.encode([(manifest.digest(part), len(part)) for part in listed])]
    uid, epoch, record = change(position, epoch, snapshot)
    return Change(uid, epoch, record._replace(parts={manifest.digest(part): part for part in new}))


def stored_parts(table):
    return sorted(
        table.read_parts("uid", [manifest.digest(part) for part in (b"a", b"b", b"c", b"d")]).values()
    )


def test_parts_stay_while_the_record_lists_them_and_an_old_owner_changes_none(table):
    a, b = table("a"), table("b")
    begin(a)
    a.write([in_parts(6, [b"a", b"b"], [b"a", b"b"])])
    a.write([in_parts(7, [b"b", b"c"], [b"c"])])
    assert stored_parts(b) == [b"b", b"c"]
    assert take(b) == in_parts(7, [b"b", b"c"], [], epoch=2).to
    assert a.write([in_parts(8, [b"d"], [b"d"])]) == {"uid"}
    assert stored_parts(b) == [b"b", b"c"]
    b.write([change(9, epoch=2)])
    assert stored_parts(b) == []


def test_a_late_write_spares_the_next_ones_parts_and_a_forged_part_is_not_read(real):
    a, late = real("a"), real("a")
    begin(a)
    a._write_parts([in_parts(7, [b"b"], [b"b"])], serial=9)
    assert late.write([in_parts(6, [b"a"], [b"a"])]) == {"uid"}
    assert stored_parts(a) == [b"b"]
    a.connection.run("UPDATE streamproc_parts SET data = 'c'")
    assert stored_parts(a) == []


@pytest.mark.parametrize("size", SNAPSHOTS)
def test_a_record_comes_back_whole_in_a_higher_epoch(table, size):
    a, b = table("a"), table("b")
    record = begin(a, snapshot=SNAPSHOTS[size])
    assert take(b) == record._replace(epoch=2)
    assert (a.owned(), b.owned(), a.epochs(["uid", "other"])) == ({}, {"uid": 2}, {"uid": 2})
    assert a.identities(["other", "uid"]) == [None, record.identity]


@pytest.mark.parametrize("size", SNAPSHOTS)
def test_an_earlier_owner_can_neither_write_nor_delete_nor_release(table, size):
    a, b = table("a"), table("b")
    record = begin(a, snapshot=SNAPSHOTS[size])
    take(b)
    assert a.write([change(9, snapshot=SNAPSHOTS[size][::-1])]) == {"uid"}
    a.write([Change("uid", 1, None)])
    a.release({"uid": 1})
    assert b.owned() == {"uid": 2}
    assert take(b) == record._replace(epoch=3)


def test_a_write_does_not_bring_a_deleted_session_back(table):
    begin(a := table("a"))
    a.write([Change("uid", 1, None)])
    assert a.write([change(6)]) == {"uid"} and row(a) is None


@pytest.mark.parametrize("size", SNAPSHOTS)
def test_a_write_that_lands_after_its_retry_changes_nothing(table, size):
    a, late = table("a"), table("a")
    begin(a)
    a.write([newest := change(7, snapshot=SNAPSHOTS[size])])
    late.write([change(6, snapshot=SNAPSHOTS[size][::-1])])
    assert take(a) == newest.to._replace(epoch=2)


def test_a_name_has_one_session_until_that_one_ends(table):
    a, b = table("a"), table("b")
    assert sorted(a.reserve([identity("uid"), identity("twin")])) == [False, True]
    a.drop([row(a)])
    begin(a)
    assert b.reserve([identity("second")]) == [False]
    a.write([ended := change(8, snapshot=[], last=b"closed")])
    assert row(b) is None and b.reserve([identity("second")]) == [True]
    assert take(b, "token of uid") == ended.to._replace(epoch=2)
    assert b.find([Query(NAME._replace(space="other"), "token of uid")]) == [None]


@pytest.mark.parametrize("meanwhile", ["taken", "adopted", "ended"])
def test_a_row_that_has_changed_since_it_was_found_is_left_alone(table, meanwhile):
    a, b = table("a"), table("b")
    begin(a)
    found = row(b)
    if meanwhile == "taken":
        take(a)
    else:
        a.write([change(5, token="new") if meanwhile == "adopted" else change(5, last=b"closed")])
    assert b.take([found]) == [NotTaken.CHANGED] and b.drop([found]) == [False]
    assert list(a.owned()) == ["uid"]


def test_of_two_claims_in_one_call_the_first_wins(table):
    record = begin(a := table("a"))
    assert a.take([row(a)] * 2) == [record._replace(epoch=2), NotTaken.CHANGED]


def test_only_what_nobody_looks_after_expires_and_only_once(table):
    a, b = table("a"), table("b")
    a.write([Change("uid", 1, begin(a)._replace(keep_seconds=0.001))])
    a.beat({})
    assert b.expire({"handler": 60}, watched_seconds=1) == []
    a.leave()
    eventually(lambda: row(b).silence > 0.001)
    assert b.expire({"handler": 60}, watched_seconds=0) == b.expire({"another": 0}, watched_seconds=99) == []
    assert b.expire({"handler": 60}, watched_seconds=99) == [NAME]
    assert a.expire({"handler": 60}, watched_seconds=99) == []


def test_a_session_is_asleep_until_its_owner_wakes_it(table):
    a, b = table("a"), table("b")
    asleep = begin(a)._replace(asleep=True, unsaved=Unsaved(7, 6))
    a.write([Change("uid", 1, asleep)])
    a.write([Change("uid", 1, NoOwner())])
    assert (row(b).owner, take(b)) == (None, asleep._replace(epoch=2))
    assert a.write([Change("uid", 1, Wake(Unsaved()))]) == {"uid"} and b.read("uid").asleep
    assert b.write([Change("uid", 2, Wake(Unsaved(9, 6)))]) == set()
    assert take(a) == asleep._replace(epoch=3, asleep=False, unsaved=Unsaved(9, 6))


def test_gateways_see_each_other_and_mail_comes_once_in_order(table):
    a, b = table("a"), table("b")
    a.beat({"url": "a's"})
    assert {each.id: each.summary for each in b.beat({})} == {"a": {"url": "a's"}, "b": {}}
    assert a.exchange({"b": b"first", "c": b"other"}) == a.exchange({"b": b"second"}) == []
    assert b.exchange({}) == [("a", b"first"), ("a", b"second")] and b.exchange({}) == []
    a.leave()
    assert [each.id for each in b.beat({})] == ["b"]


# Postgres alone


def test_a_database_that_was_made_under_the_c_locale_works(postgres, stack):
    postgres.sql("CREATE DATABASE ascii ENCODING 'SQL_ASCII' TEMPLATE template0")
    connection = PostgresConnection(parse_url(postgres.url("ascii")))
    stack.callback(connection.close)
    schema.set_up(connection)
    table = PostgresTable(connection, Signer("secret"), "a")
    table.write([Change("uid", 1, record := begin(table)._replace(asleep=True))])
    assert take(table) == record._replace(epoch=2)
    assert table.sleepers(SleeperQuery(None, "", "é", ("", "", ""), 9)) == ([(NAME, "uid", False)], 1)


def test_racing_gateways_set_up_once_and_each_name_and_row_goes_to_one(real):
    names = [NAME._replace(id=str(number)) for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(real, "abcd"))
        orders = list(zip(tables, itertools.cycle([1, -1])))

        def reserve(table, step):
            own = [identity(f"{id(table)} {name.id}", name) for name in names][::step]
            won = list(itertools.compress(own, table.reserve(own)))
            assert not table.write([change(1, uid=each.uid, name=each.name) for each in won])
            return len(won)

        assert sum(pool.map(reserve, *zip(*orders, strict=True))) == 50
        rows = tables[0].find([Query(name) for name in names])
        taken = itertools.chain(*pool.map(lambda order: order[0].take(rows[:: order[1]]), orders))
    assert sorted(each.identity.name for each in taken if each is not NotTaken.CHANGED) == sorted(names)


@pytest.mark.parametrize(
    ("size", "forgery"),
    [
        ("small", "UPDATE streamproc_sessions SET body = overlay(body PLACING 'x' FROM length(body))"),
        ("small", "UPDATE streamproc_sessions SET body = 'not msgpack'"),
        ("small", "UPDATE streamproc_sessions SET head = head || 'x'"),
        ("small", "UPDATE streamproc_sessions SET signature = ''"),
        ("small", "UPDATE streamproc_sessions SET uid = 'another'"),
        ("small", "UPDATE streamproc_sessions SET token = sha256('mine')"),
        ("large", "UPDATE streamproc_pieces SET data = 'evil' WHERE number = 2"),
        ("large", "DELETE FROM streamproc_pieces WHERE number = 2"),
    ],
)
def test_whatever_is_changed_behind_a_gateways_back_is_refused(real, size, forgery):
    begin(a := real("a"), snapshot=SNAPSHOTS[size])
    a.connection.run(forgery)
    assert take(a) is NotTaken.FORGED


def test_a_claim_signs_with_the_newest_secret_so_that_the_old_one_can_go(real):
    record = begin(real("a", secret="old"))
    new = real("c", secret="new")
    assert not row(new).trusted
    take(real("b", secret="new, old"))
    assert row(new).trusted and take(new) == record._replace(epoch=3)


def test_mail_and_summaries_under_another_secret_are_not_read(real):
    a, stranger = real("a"), real("b", secret="other")
    stranger.beat({"url": "forged"})
    stranger.exchange({"a": b"forged"})
    assert a.exchange({}) == [] and [each.summary for each in a.beat({}) if each.id == "b"] == [None]


def test_only_the_latest_snapshots_pieces_are_kept(real):
    a = real("a")

    def pieces():
        return a.connection.run("SELECT count(*) FROM streamproc_pieces")[0][0]

    begin(a, snapshot=SNAPSHOTS["large"])
    a.write([change(6, snapshot=SNAPSHOTS["large"])])
    assert pieces() == 3
    a.write([change(7)])
    assert pieces() == 0
    a.write([change(8, snapshot=SNAPSHOTS["large"])])
    a.write([Change("uid", 1, None)])
    assert pieces() == 0


def test_a_newer_schema_is_refused(real):
    real("a").connection.run("UPDATE streamproc_schema SET version = 99")
    with pytest.raises(SetupError, match="has schema 99, and this release reads 2"):
        real("b")


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@host/db",
        "host=x password=hunter2",
        "postgresql://me:hunter2%zz@host/db",
        "postgresql://me:a@hunter2@host/db",
        "postgresql://me:hunter2/x@host/db",
        "postgresql://me:hunter2@host/db?nonsense=1",
        "",
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url):
    with pytest.raises(SetupError, match="must look like") as refusal:
        parse_url(url)
    assert "hunter2" not in str(refusal.value)
