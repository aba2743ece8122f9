//! Tests through the real gRPC API, in one binary so that there is one link.
//!
//! `api` starts servers inside the test, on a clock that it moves. It runs on the embedded store,
//! or on PostgreSQL if `LAPSEDB_TEST_POSTGRES` holds a server's URL, without a database name.
//! `program` runs the real program, on the real clock. `layers` checks the imports in the sources.

mod api;
mod cli;
mod cluster;
mod console;
mod deploy;
mod layers;
mod program;
mod support;
