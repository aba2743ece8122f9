//! Generates the gRPC code with a compiler written in Rust, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const FILES: [&str; 5] = [
    "lapsedb/v1/admin_service.proto",
    "lapsedb/v1/change_feed_service.proto",
    "lapsedb/v1/expiration_service.proto",
    "lapsedb/v1/item_service.proto",
    "lapsedb/v1/test_clock_service.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files(FILES)?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .bytes(".lapsedb.v1.BackupResponse.data")
        .compile_fds(compiler.file_descriptor_set())?;

    // Users have their own stubs for health, so it is not among the API's files.
    println!("cargo::rerun-if-changed=src/grpc/health.proto");
    let mut health = protox::Compiler::new(["src/grpc"])?;
    health.include_source_info(true).open_files(["health.proto"])?;
    fs::write(out.join("health.bin"), health.encode_file_descriptor_set())?;
    tonic_prost_build::configure().build_client(false).build_server(false).compile_fds(health.file_descriptor_set())?;
    Ok(())
}
