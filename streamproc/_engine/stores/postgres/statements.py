"""The SQL. Many sessions go in one statement, as arrays, because each statement costs a commit."""

#: Every statement that changes several rows locks them in this order first, so that no two deadlock.
_LOCKED = "locked AS (SELECT uid FROM streamproc_sessions WHERE uid = ANY(%(uid)s) ORDER BY uid FOR UPDATE)"
_HEARD = "greatest(s.since, (SELECT seen FROM streamproc_gateways WHERE id = s.owner))"
_SILENCE = f"extract(epoch FROM now() - {_HEARD})::float8"
_ROW = f"s.uid, s.epoch, s.stage, s.token, s.nonce, s.owner, {_SILENCE}, s.digest, s.signature, s.unsaved"
_AS_FOUND = """
    unnest(%(uid)s::text[], %(epoch)s::bigint[], %(stage)s::text[], %(token)b::bytea[])
        AS found (uid, epoch, stage, token) JOIN locked USING (uid)
WHERE (s.uid, s.epoch, s.stage, s.token) = (found.uid, found.epoch, found.stage, found.token)
"""

FIND_BY_NAME = f"SELECT s.name, {_ROW} FROM streamproc_sessions s WHERE name = ANY(%b) AND stage <> 'ended'"
FIND_BY_TOKEN = f"SELECT s.name, {_ROW} FROM streamproc_sessions s WHERE token = ANY(%b)"
HEADS = "SELECT uid, head FROM streamproc_sessions WHERE uid = ANY(%s)"
OWNED = "SELECT uid, epoch FROM streamproc_sessions WHERE owner = %s"
EPOCHS = "SELECT uid, epoch FROM streamproc_sessions WHERE uid = ANY(%s)"

RESERVE = """
INSERT INTO streamproc_sessions
    (uid, name, handler, token, nonce, head, stage, owner, epoch, body, digest, signature)
SELECT *, 'reserved', %(owner)s, %(epoch)s, '', '', ''
FROM unnest(
    %(uid)s::text[], %(name)b::bytea[], %(handler)s::text[], %(token)b::bytea[], %(nonce)b::bytea[],
    %(head)b::bytea[]
) AS new (uid, name) ORDER BY name
ON CONFLICT DO NOTHING RETURNING uid
"""

# It returns little: Postgres commits only after it has sent the answer, which a frozen gateway never reads.
TAKE = f"""
WITH {_LOCKED}
UPDATE streamproc_sessions s
SET epoch = s.epoch + 1, serial = 0, owner = %(owner)s, since = now(),
    asleep = CASE WHEN s.asleep = s.epoch THEN s.epoch + 1 END
FROM {_AS_FOUND} RETURNING found.uid, found.epoch, found.stage, found.token
"""

# One statement, so that the row and its pieces are of the same moment.
READ = """
SELECT s.uid, s.epoch, -1 AS number, s.head, s.body, s.signature, s.asleep = s.epoch, s.unsaved
FROM streamproc_sessions s WHERE uid = ANY(%(uid)s)
UNION ALL
SELECT s.uid, s.epoch, number, '', data, '', NULL, NULL
FROM streamproc_sessions s JOIN streamproc_pieces USING (uid, version) WHERE uid = ANY(%(uid)s)
"""

SIGN_AGAIN = "UPDATE streamproc_sessions SET signature = %s WHERE uid = %s AND digest = %s"

DROP = f"WITH {_LOCKED} DELETE FROM streamproc_sessions s USING {_AS_FOUND} RETURNING s.uid"

WRITE = f"""
WITH {_LOCKED},
change AS (
    SELECT * FROM unnest(
        %(uid)s::text[], %(epoch)s::bigint[], %(stage)s::text[], %(token)b::bytea[], %(nonce)b::bytea[],
        %(head)b::bytea[], %(body)b::bytea[], %(digest)b::bytea[], %(signature)b::bytea[],
        %(asleep)s::bigint[], %(unsaved)b::bytea[], %(grace)s::float8[], %(space)s::text[], %(id)b::bytea[],
        %(folded_id)b::bytea[], %(live)s::boolean[], %(bytes)s::bigint[]
    ) AS change (
        uid, epoch, stage, token, nonce, head, body, digest, signature,
        asleep, unsaved, grace, space, id, folded_id, live, bytes
    ) JOIN locked USING (uid)
),
deleted AS (
    DELETE FROM streamproc_sessions s USING change c
    WHERE s.uid = c.uid AND s.epoch = c.epoch AND c.stage = 'deleted'
),
saved AS (
    UPDATE streamproc_sessions s
    SET (stage, token, nonce, head, body, digest, signature, serial, version) = (
        c.stage, c.token, c.nonce, c.head, c.body, c.digest, c.signature,
        %(serial)s, ARRAY[c.epoch, %(serial)s]
    ), (asleep, unsaved, grace, space, id, folded_id, live, bytes) = (
        c.asleep, c.unsaved, c.grace, c.space, c.id, c.folded_id, c.live, c.bytes
    )
    FROM change c
    WHERE s.uid = c.uid AND s.epoch = c.epoch AND s.serial <= %(serial)s AND c.stage <> 'deleted'
    RETURNING s.uid, s.version
),
outdated AS (
    DELETE FROM streamproc_pieces p USING saved WHERE p.uid = saved.uid AND p.version < saved.version
),
unlisted AS (
    DELETE FROM streamproc_parts p USING saved WHERE p.uid = saved.uid
    AND (p.uid, p.digest) NOT IN (SELECT * FROM unnest(%(listed_uid)s::text[], %(listed_digest)b::bytea[]))
)
SELECT uid FROM saved
"""

WAKE = f"""
WITH {_LOCKED}
UPDATE streamproc_sessions s SET asleep = NULL, unsaved = woken.unsaved, serial = %(serial)s
FROM unnest(%(uid)s::text[], %(epoch)s::bigint[], %(unsaved)b::bytea[]) AS woken (uid, epoch, unsaved)
    JOIN locked USING (uid)
WHERE s.uid = woken.uid AND s.epoch = woken.epoch AND s.serial <= %(serial)s RETURNING s.uid
"""

# A session whose gateway has died is asleep too, as far as clients can tell.
_ASLEEP = f"stage = 'saved' AND (asleep = epoch OR owner IS NULL OR {_SILENCE} > %(lease)s)"

USAGE = f"""
SELECT space, handler, sum(bytes)::bigint, count(*) FILTER (WHERE {_ASLEEP})
FROM streamproc_sessions s WHERE bytes IS NOT NULL GROUP BY space, handler
"""

_SLEEPERS = f"""
FROM streamproc_sessions s WHERE {_ASLEEP} AND space = coalesce(%(space)s, space)
AND %(handler)s IN ('', handler) AND position(%(search)s::bytea IN folded_id) > 0
"""
COUNT_SLEEPERS = f"SELECT count(*) {_SLEEPERS}"
SLEEPERS = f"""
SELECT space, handler, id, uid, live {_SLEEPERS}
AND (handler COLLATE "C", id, space) > (%(after_handler)s, %(after_id)s::bytea, %(after_space)s)
ORDER BY handler COLLATE "C", id, space LIMIT %(limit)s
"""

# With the serial raised, no earlier write can land, so the pieces that it left can go.
BEGIN_PIECES = """
WITH begun AS (
    UPDATE streamproc_sessions SET serial = %(serial)s
    WHERE uid = %(uid)s AND epoch = %(epoch)s AND serial <= %(serial)s RETURNING uid, version
),
unfinished AS (
    DELETE FROM streamproc_pieces p USING begun
    WHERE p.uid = begun.uid AND p.version <> begun.version
    AND p.version < ARRAY[%(epoch)s, %(serial)s]::bigint[]
)
SELECT uid FROM begun
"""

PIECE = """
INSERT INTO streamproc_pieces
SELECT uid, ARRAY[%(epoch)s, %(serial)s]::bigint[], %(number)s, %(data)s
FROM streamproc_sessions WHERE uid = %(uid)s AND epoch = %(epoch)s FOR KEY SHARE
ON CONFLICT DO NOTHING
"""

# The serial is raised here too, or an earlier write that lands late would collect these parts.
WRITE_PARTS = f"""
WITH {_LOCKED},
new AS (
    SELECT * FROM unnest(%(uid)s::text[], %(epoch)s::bigint[], %(digest)b::bytea[], %(data)b::bytea[])
        AS new (uid, epoch, digest, data)
),
begun AS (
    UPDATE streamproc_sessions s SET serial = %(serial)s
    FROM (SELECT DISTINCT uid, epoch FROM new) AS held JOIN locked USING (uid)
    WHERE s.uid = held.uid AND s.epoch = held.epoch AND s.serial <= %(serial)s RETURNING s.uid
)
INSERT INTO streamproc_parts SELECT uid, digest, data FROM new JOIN begun USING (uid) ON CONFLICT DO NOTHING
"""

READ_PARTS = "SELECT digest, data FROM streamproc_parts WHERE uid = %s AND digest = ANY(%b)"

PROBE = "UPDATE streamproc_schema SET version = version"

RELEASE = f"""
WITH {_LOCKED}
UPDATE streamproc_sessions s SET owner = NULL, since = now()
FROM unnest(%(uid)s::text[], %(epoch)s::bigint[]) AS held (uid, epoch) JOIN locked USING (uid)
WHERE s.uid = held.uid AND s.epoch = held.epoch
"""

# A row that is taken meanwhile is either locked, or checked again with its new `since`.
EXPIRE = f"""
WITH gateways AS (
    DELETE FROM streamproc_gateways WHERE id IN (
        SELECT id FROM streamproc_gateways g WHERE seen < now() - interval '1 minute'
        AND NOT EXISTS (SELECT FROM streamproc_sessions WHERE owner = g.id) FOR UPDATE SKIP LOCKED
    )
),
mail AS (
    DELETE FROM streamproc_mail WHERE number IN (
        SELECT number FROM streamproc_mail WHERE sent < now() - interval '10 s' FOR UPDATE SKIP LOCKED
    )
)
DELETE FROM streamproc_sessions WHERE uid IN (
    SELECT uid FROM streamproc_sessions s
    JOIN unnest(%(handlers)s::text[], %(keep)s::float8[]) AS served (handler, keep) USING (handler),
    LATERAL (SELECT coalesce(grace, keep), CASE WHEN owner IS NULL THEN 0 ELSE %(lease)s END)
        AS waits (kept, lease)
    WHERE owner IS DISTINCT FROM %(owner)s AND {_SILENCE} > kept + lease
    AND %(watched)s > least(kept, %(return)s) + lease
    LIMIT 100 FOR UPDATE OF s SKIP LOCKED
) RETURNING name
"""

BEAT = """
WITH own AS (
    INSERT INTO streamproc_gateways VALUES (%(id)s, now(), %(summary)s)
    ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, summary = excluded.summary RETURNING *
)
SELECT id, greatest(extract(epoch FROM now() - seen), 0)::float8, summary
FROM (SELECT * FROM own UNION ALL SELECT * FROM streamproc_gateways WHERE id <> %(id)s) AS everyone
"""

SEND = """
WITH sent AS (
    INSERT INTO streamproc_mail (sender, recipient, body)
    SELECT %s, * FROM unnest(%s::text[], %b::bytea[]) RETURNING recipient
)
SELECT count(pg_notify('streamproc_' || recipient, ''))
FROM sent, set_config('synchronous_commit', 'off', true)
"""

COLLECT = """
WITH collected AS (DELETE FROM streamproc_mail WHERE recipient = %s RETURNING number, sender, body)
SELECT sender, body FROM collected ORDER BY number
"""

LEAVE = "DELETE FROM streamproc_gateways WHERE id = %s"

COPY = """
INSERT INTO streamproc_sessions
    (uid, name, handler, token, nonce, head, stage, epoch, body, digest, signature)
VALUES (%(uid)s, %(name)s, %(handler)s, %(token)s, %(nonce)s, '', 'reserved', %(epoch)s, '', '', '')
ON CONFLICT DO NOTHING RETURNING uid
"""
