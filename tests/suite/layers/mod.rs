//! Imports point one way: down the layers, and without a cycle inside a folder.
//!
//! In a folder, each file is a node, `mod.rs` included, and so is each subfolder as a whole. A name
//! that a child takes from its parent counts as an import of the file that the parent got it from.
//! So `super::Name` is always allowed for a mere re-export. If `mod.rs` defines the name itself, it
//! is allowed only while `mod.rs` imports nothing that leads back to that child. A `mod` line is not
//! an import.

mod imports;

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
};

use imports::Imports;

/// From the top down. A module may import from any row below its own.
const LAYERS: &[&[&str]] = &[
    &["simulation"],
    &["cli"],
    &["server"],
    &["console", "cosmos"],
    &["grpc"],
    &["service"],
    &["check", "push"],
    &["store"],
    &["migrate"],
    &["storage"],
    &["query"],
    &["access", "clock", "parallel", "proto", "quota", "tls"],
    &["model"],
];

/// Imports that point down but are still forbidden, so that a front cannot bypass `service`.
const FORBIDDEN: &[(&str, &str)] = &[
    ("console", "storage"),
    ("console", "store"),
    ("cosmos", "storage"),
    ("cosmos", "store"),
    ("grpc", "storage"),
    ("grpc", "store"),
];

/// The folders that must have no cycle, in themselves or in any folder below them.
const ACYCLIC_FOLDERS: &[&str] = &[
    "access", "check", "cli", "console", "cosmos", "grpc", "migrate", "model", "query", "server", "service", "store",
    "storage", "push", "quota",
];

fn layer_violations(imports: &Imports) -> Vec<String> {
    let row = |name: &str| LAYERS.iter().position(|row| row.contains(&name));
    let violations = imports.iter().filter_map(|(from, to)| {
        let (upper, lower) = (from.first()?.as_str(), to.first().map_or("lib", String::as_str));
        let why = match (row(upper), row(lower)) {
            _ if upper == lower => return None,
            (None, _) | (_, None) => "one of them is in no layer",
            (upper, lower) if upper >= lower => "that is not a lower layer",
            _ if FORBIDDEN.contains(&(upper, lower)) => "it must go through service",
            _ => return None,
        };
        Some(format!("{} imports {lower}, but {why}", from.join("::")))
    });
    violations.collect()
}

/// Lists cycles in the given folders, the shortest first. No import is listed twice.
fn cycles(imports: &Imports, folders: &[&str]) -> Vec<String> {
    // An import joins two nodes of the deepest folder that holds both of its ends.
    let edges = imports.iter().filter_map(|(from, to)| {
        let depth = from.iter().zip(to).take_while(|(left, right)| left == right).count();
        let folder = from[..depth].join("/");
        let node = |module: &[String]| format!("{folder}/{}", module.get(depth).map_or("mod", String::as_str));
        folders.iter().any(|listed| std::path::Path::new(&folder).starts_with(listed)).then(|| (node(from), node(to)))
    });
    let mut edges: BTreeSet<_> = edges.collect();
    let mut cycles = Vec::new();
    while let Some(cycle) = edges.iter().filter_map(|(start, _)| shortest_cycle(&edges, start)).min_by_key(Vec::len) {
        edges.retain(|(from, to)| !cycle.windows(2).any(|pair| pair[0] == *from && pair[1] == *to));
        cycles.push(cycle.join(" -> "));
    }
    cycles
}

/// Searches breadth first for a route from `start` back to it.
fn shortest_cycle(edges: &BTreeSet<(String, String)>, start: &str) -> Option<Vec<String>> {
    let (mut routes, mut reached) = (VecDeque::from([vec![start.to_owned()]]), BTreeSet::new());
    while let Some(route) = routes.pop_front() {
        for (_, next) in edges.iter().filter(|(from, to)| Some(from) == route.last() && reached.insert(to)) {
            let longer = [&route[..], std::slice::from_ref(next)].concat();
            if next == start {
                return Some(longer);
            }
            routes.push_back(longer);
        }
    }
    None
}

fn library() -> Imports {
    imports::find(&|file| fs::read_to_string(format!("{}/src/{file}", env!("CARGO_MANIFEST_DIR"))).ok())
}

/// A crate whose other files are empty.
fn sample(files: &[(&str, &str)]) -> Imports {
    imports::find(&|file| Some(files.iter().find(|(name, _)| *name == file).map_or("", |(_, text)| text).to_owned()))
}

#[test]
fn imports_point_down_the_layers() {
    let violations = layer_violations(&library());
    assert!(violations.is_empty(), "\n{}", violations.join("\n"));
}

#[test]
fn folders_have_no_import_cycle() {
    let imports = library();
    for folder in ACYCLIC_FOLDERS {
        assert!(imports.iter().any(|(from, _)| from.join("/") == *folder), "{folder} is not a folder with imports");
    }
    let cycles = cycles(&imports, ACYCLIC_FOLDERS);
    assert!(cycles.is_empty(), "\n{}", cycles.join("\n"));
}

#[test]
fn a_cycle_is_found_however_it_is_written() {
    let with_second = |text| {
        let parent = "mod a; mod b; pub use a::A; use b::B; struct Own;";
        let files = [("lib.rs", "mod f;"), ("f.rs", parent), ("f/a.rs", "use super::B;"), ("f/b.rs", text)];
        cycles(&sample(&files), &["f"])
    };
    for text in [
        "use super::a::A;",
        "use super::A as Renamed;",
        "use crate::{f::{b, a::{self}}};",
        "use super::a::*;",
        "fn run() { call!(Vec::<crate::f::A>::new()) }",
        "mod inner { use super::super::A; }",
        "struct B { #[cfg(test)] probe: u8, a: super::A }",
    ] {
        assert_eq!(with_second(text), ["f/a -> f/b -> f/a"], "{text}");
    }
    assert_eq!(with_second("use super::Own;"), ["f/b -> f/mod -> f/b"]);
    for text in [
        "/// [`super::A`]\npub(super) const TEXT: &str = \"super::A\";",
        "#[cfg(test)] mod tests { use crate::f::A; }",
        "#[cfg(test)] fn probe() -> Result<u8, super::A> { super::A::new() }",
    ] {
        assert_eq!(with_second(text), [""; 0], "{text}");
    }
}

#[test]
fn an_import_against_the_layers_is_found() {
    let root = "mod clock; mod grpc; mod model; mod storage; mod stray; mod tls; pub use grpc::Front;";
    for (file, text, expected) in [
        ("model.rs", "use crate::Front;", "model imports grpc, but that is not a lower layer"),
        ("tls.rs", "use crate::clock::Clock;", "tls imports clock, but that is not a lower layer"),
        ("grpc.rs", "use crate::{model, storage};", "grpc imports storage, but it must go through service"),
        ("stray.rs", "use crate::model;", "stray imports model, but one of them is in no layer"),
    ] {
        assert_eq!(layer_violations(&sample(&[("lib.rs", root), (file, text)])), [expected]);
    }
}
