-- Schema version 2. Every table but the first is keyed by shard (see key.rs), and only an admin's change
-- needs two shards' rows to change together. On Citus, each table with that column is distributed by it.
-- Times are milliseconds since the Unix epoch, and records are those of src/storage/records.

CREATE SCHEMA IF NOT EXISTS lapsedb;

CREATE TABLE lapsedb.schema_version (version integer PRIMARY KEY);
INSERT INTO lapsedb.schema_version VALUES (2);

-- A commit locks its shard's row and rewrites the state. The indexed times are rounded up, so that few
-- commits change them. With room in the page, the others leave nothing for vacuum to do.
CREATE TABLE lapsedb.shards (
    shard     text COLLATE "C" PRIMARY KEY,
    signal    bigint, -- changes when subscribers should look again
    wake_ms   bigint, -- when the shard next has work
    settings  bytea,  -- this and the state are null only inside the transaction that creates the shard
    state     bytea,
    signal_ms bigint, -- when the signal last changed
    change_id bigint  -- on Citus: random, and given to all of a container's shards by each change of an admin
) WITH (fillfactor = 50);
CREATE INDEX shards_by_wake ON lapsedb.shards (wake_ms);
CREATE INDEX shards_by_signal ON lapsedb.shards (signal_ms);

CREATE TABLE lapsedb.subscriptions (
    shard  text COLLATE "C" NOT NULL,
    id     bigint NOT NULL,
    record bytea  NOT NULL,
    PRIMARY KEY (shard, id)
) WITH (fillfactor = 50);

CREATE TABLE lapsedb.items (
    shard        text COLLATE "C" NOT NULL,
    key          bytea    NOT NULL, -- partition key and id; a long partition key is hashed to fit the index
    long_key     bytea,             -- the whole key, if it was
    revision     bigint   NOT NULL,
    write_ms     bigint   NOT NULL,
    ttl          integer,
    bytes        integer  NOT NULL,
    expiry_index smallint,          -- 0 inherits the default, 1 has its own ttl, null never expires
    expiry_ms    bigint,
    body         bytea    NOT NULL,
    header       bytea,             -- the whole record, if the other columns do not say all of it
    expire_at_ms bigint,            -- its position by absolute deadline
    PRIMARY KEY (shard, key)
);
CREATE INDEX items_by_expiry ON lapsedb.items (shard, expiry_index, expiry_ms, revision)
    WHERE expiry_index IS NOT NULL;
CREATE INDEX items_by_expire_at ON lapsedb.items (shard, expire_at_ms, revision) WHERE expire_at_ms IS NOT NULL;

-- The secondary indexes. `entry` is an indexed value and then `key`, which is as in `items`. They are in order
-- under the shard's id, since its name could leave no room for them in a page.
CREATE TABLE lapsedb.entries (
    shard    text COLLATE "C" NOT NULL,
    key      bytea   NOT NULL,
    ordinal  integer NOT NULL,
    shard_id bigint  NOT NULL,
    entry    bytea   NOT NULL,
    long_key bytea,
    PRIMARY KEY (shard, key, ordinal)
);
CREATE INDEX entries_in_order ON lapsedb.entries (shard_id, entry);

CREATE TABLE lapsedb.events (
    shard       text COLLATE "C" NOT NULL,
    sequence    bigint  NOT NULL,
    key         bytea   NOT NULL,
    revision    bigint  NOT NULL,
    write_ms    bigint  NOT NULL,
    ttl         integer,
    bytes       integer NOT NULL,
    deadline_ms bigint  NOT NULL,
    record_ms   bigint  NOT NULL,
    body        bytea,            -- null in a key-only event
    header      bytea,
    PRIMARY KEY (shard, sequence)
);

CREATE TABLE lapsedb.leases (
    shard        text COLLATE "C" NOT NULL,
    subscription bigint NOT NULL,
    sequence     bigint NOT NULL,
    attempt      bigint NOT NULL,
    return_ms    bigint NOT NULL,
    reason       bytea,
    PRIMARY KEY (shard, subscription, sequence)
);
-- The predicate is always true. It keeps the planner from using this index for lookups by sequence.
CREATE INDEX leases_by_return ON lapsedb.leases (shard, subscription, return_ms, sequence)
    WHERE attempt >= 0;

-- The entries of the change feed.
CREATE TABLE lapsedb.changes (
    shard  text COLLATE "C" NOT NULL,
    number bigint NOT NULL,
    record bytea  NOT NULL,
    PRIMARY KEY (shard, number)
);

-- The bodies that the feed keeps of versions that have ended. An expired item's is in the `event` of that sequence.
CREATE TABLE lapsedb.bodies (
    shard    text COLLATE "C" NOT NULL,
    revision bigint NOT NULL,
    body     bytea,
    event    bigint,
    PRIMARY KEY (shard, revision)
);
