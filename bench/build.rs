//! Generates LapseDB's client, and the server side that the ceiling implements, from its protos.

use std::error::Error;

const FILES: [&str; 4] = [
    "lapsedb/v1/admin_service.proto",
    "lapsedb/v1/change_feed_service.proto",
    "lapsedb/v1/expiration_service.proto",
    "lapsedb/v1/item_service.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../proto");
    tonic_prost_build::configure().generate_default_stubs(true).compile_fds(protox::compile(FILES, ["../proto"])?)?;
    Ok(())
}
