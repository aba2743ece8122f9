//! Why a call failed: a [`Reason`] for programs, grouped by the [`Kind`] of thing to do about it.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Fix the request.
    Invalid,
    /// The thing is absent, or expired.
    NotFound,
    /// The name or id is taken.
    Exists,
    /// The etag is stale: read again.
    Conflict,
    /// The request is well formed, but the state forbids it, or asks for `force`.
    Precondition,
    /// The log no longer reaches back to the cursor.
    Trimmed,
    /// Nothing was written. Wait, then retry.
    Exhausted,
    /// Present a valid token.
    Unauthenticated,
    /// The token does not allow this.
    Denied,
    /// This address does not serve the call.
    Unimplemented,
    /// Nothing was written. Retry, perhaps on another node.
    Unavailable,
    /// The caller's deadline passed. A write may have been made, if its commit had begun.
    TimedOut,
    /// The write may or may not have been made.
    Uncertain,
    /// The server has a bug. Nothing was written, and stored data is not at fault.
    Internal,
    /// Stored data is damaged: restore from a backup.
    DataLoss,
}

impl Kind {
    /// The name of its `google.rpc.Code`.
    pub fn code_name(self) -> &'static str {
        match self {
            Self::Invalid => "INVALID_ARGUMENT",
            Self::NotFound => "NOT_FOUND",
            Self::Exists => "ALREADY_EXISTS",
            Self::Conflict => "ABORTED",
            Self::Precondition => "FAILED_PRECONDITION",
            Self::Trimmed => "OUT_OF_RANGE",
            Self::Exhausted => "RESOURCE_EXHAUSTED",
            Self::Unauthenticated => "UNAUTHENTICATED",
            Self::Denied => "PERMISSION_DENIED",
            Self::Unimplemented => "UNIMPLEMENTED",
            Self::Unavailable => "UNAVAILABLE",
            Self::TimedOut => "DEADLINE_EXCEEDED",
            Self::Uncertain => "UNKNOWN",
            Self::Internal => "INTERNAL",
            Self::DataLoss => "DATA_LOSS",
        }
    }
}

macro_rules! reasons {
    ($($kind:ident: $($reason:ident),+;)+) => {
        /// Every reason that an error can have. A test holds the table in `docs/errors.md` to this list.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
        #[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
        pub enum Reason {
            $($($reason,)+)+
        }

        impl Reason {
            pub fn kind(self) -> Kind {
                match self {
                    $($(Self::$reason)|+ => Kind::$kind,)+
                }
            }
        }
    };
}

reasons! {
    Invalid: BatchTooLarge, CosmosUnsupported, ForeignAckId, ForeignCursor, FutureUpdateTime, InvalidAckId, InvalidBackup, InvalidBatch,
        InvalidBucketCount, InvalidChangeFeed, InvalidConfiguration, InvalidCursor, InvalidDuration, InvalidExpireAt,
        InvalidExpireAtPath, InvalidFilter, InvalidMaxAttempts, InvalidPush, InvalidShardCount, InvalidTime, InvalidId, InvalidIndex, InvalidJson,
        InvalidName, InvalidOperation, InvalidPageSize, InvalidPageToken, InvalidPartitionKey,
        InvalidPartitionKeyPath, InvalidPatch, InvalidRequest, InvalidThroughput, InvalidTtl, ItemTooDeep,
        ItemTooLarge, MissingPartitionKey, NotGrpc, NotJson, PartitionKeyMismatch, QueryMemoryLimit, QueryParameter,
        QuerySyntax, QueryTooComplex, QueryUnsupported, RepeatedProperty, RequestTooLarge, RowTooLarge, TooManyIndexEntries,
        UnreadableBody;
    NotFound: ContainerNotFound, DatabaseNotFound, IndexNotFound, ItemNotFound, ServiceNotFound, SubscriptionNotFound, TokenNotFound;
    Exists: ContainerExists, DatabaseExists, IndexExists, ItemExists, SubscriptionExists, TokenExists, UniqueIndexViolated;
    Conflict: ContainerRecreated, EtagMismatch;
    Precondition: CannotListen, ChangeFeedOff, ClockAhead, ConditionFailed, ContainerNotEmpty, DatabaseNotEmpty, FilterNeedsItem, DataDirectory, NoTestClock, PurgeBehind,
        SchemaNotCreated, SchemaVersion, StoreNotEmpty, SubscriptionNotEmpty, TooManyIndexes, TooManySubscriptions,
        UnsupportedFeature, WouldExpireItems, WouldSkipExpirations;
    Trimmed: CursorTrimmed;
    Exhausted: ChangeFeedBuilding, DiskFull, FiltersBehind, Overloaded, Throttled;
    Unauthenticated: TokenExpired, TokenInvalid, TokenMissing, TokenRevoked;
    Denied: ForeignHost, ForeignOrigin, PermissionDenied, StaleSignature;
    Unimplemented: UnknownEncoding, UnknownMethod, WrongPlane;
    Unavailable: ContainerLocked, DatabaseRefused, DatabaseUnavailable, Restoring, ShuttingDown, StorageFailed,
        StorageStalled, StoreDied, ThreadFailed;
    TimedOut: DeadlineExceeded;
    Uncertain: CommitUncertain;
    Internal: InternalError;
    DataLoss: DataDamaged;
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use strum::VariantArray;

    use super::*;

    #[test]
    fn the_docs_list_every_reason_under_its_code_and_no_other() {
        let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
        let mut documented = BTreeSet::new();
        for row in include_str!("../../docs/errors.md").lines().filter(|line| line.starts_with("| `")) {
            let cells: Vec<_> = row.split('|').collect();
            documented.extend(quoted(cells[1]).flat_map(|code| quoted(cells[2]).map(move |reason| (code, reason))));
        }
        let known: BTreeSet<_> =
            Reason::VARIANTS.iter().map(|reason| (reason.kind().code_name(), reason.into())).collect();
        assert_eq!(documented.symmetric_difference(&known).collect::<Vec<_>>(), [] as [&(&str, &str); 0]);
    }
}
