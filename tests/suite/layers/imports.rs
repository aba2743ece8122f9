//! Reads the library's sources, and finds which module imports which.
//!
//! It works on tokens, so it sees paths in expressions and macro calls as well as in `use` items,
//! and none in comments or strings. Whatever is under `#[cfg(test)]` is left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::Peekable,
};

use proc_macro2::{Delimiter, TokenStream, TokenTree, token_stream::IntoIter};

/// The segments of a path. A module's path starts below the crate's root.
pub type Path = Vec<String>;

/// Pairs of an importing module and an imported one.
pub type Imports = BTreeSet<(Path, Path)>;

type Tokens = Peekable<IntoIter>;

/// Finds the imports of a crate. `read` returns the text of a file, named as from `src`.
pub fn find(read: &dyn Fn(&str) -> Option<String>) -> Imports {
    let mut sources = Sources { read, modules: BTreeMap::new() };
    sources.load(&[]);
    let mut imports = Imports::new();
    for (from, module) in &sources.modules {
        let imported = module.paths.iter().filter_map(|path| sources.resolve(from, from, path));
        imports.extend(imported.filter(|to| to != from).map(|to| (from.clone(), to)));
    }
    imports
}

struct Sources<'a> {
    read: &'a dyn Fn(&str) -> Option<String>,
    modules: BTreeMap<Path, Module>,
}

#[derive(Default)]
struct Module {
    /// Every path in the module, as it is written.
    paths: Vec<Path>,
    /// The path behind each name that a `use` brings in.
    uses: BTreeMap<String, Path>,
}

impl Sources<'_> {
    fn load(&mut self, module: &[String]) {
        let stem = if module.is_empty() { "lib".to_owned() } else { module.join("/") };
        let text = (self.read)(&format!("{stem}.rs")).or_else(|| (self.read)(&format!("{stem}/mod.rs")));
        self.scan(module, text.unwrap_or_else(|| panic!("{stem} has no file")).parse().unwrap());
    }

    fn scan(&mut self, module: &[String], stream: TokenStream) {
        self.modules.entry(module.to_vec()).or_default();
        let mut tokens = stream.into_iter().peekable();
        while let Some(token) = tokens.next() {
            match token {
                TokenTree::Punct(hash) if hash.as_char() == '#' && accept(&mut tokens, "[cfg(test)]") => {
                    skip_item(&mut tokens);
                }
                TokenTree::Ident(word) if word == "mod" => {
                    let child = [module, &[tokens.next().unwrap().to_string()]].concat();
                    match tokens.next() {
                        Some(TokenTree::Group(body)) => self.scan(&child, body.stream()),
                        _ => self.load(&child),
                    }
                }
                TokenTree::Ident(word) => {
                    let found = self.modules.get_mut(module).unwrap();
                    if word == "use" {
                        let uses = read_paths(Vec::new(), &mut tokens);
                        found.paths.extend(uses.iter().map(|(_, path)| path.clone()));
                        found.uses.extend(uses);
                    } else if accept(&mut tokens, ":") && accept(&mut tokens, ":") {
                        let paths = read_paths(vec![word.to_string()], &mut tokens);
                        found.paths.extend(paths.into_iter().map(|(_, path)| path));
                    }
                }
                TokenTree::Group(group) => self.scan(module, group.stream()),
                _ => {}
            }
        }
    }

    /// The module that `importer` depends on through a path that is written in `scope`, or `None`
    /// if the path is local or leads to another crate.
    fn resolve(&self, importer: &[String], scope: &[String], path: &[String]) -> Option<Path> {
        let mut module = scope.to_vec();
        for (index, segment) in path.iter().enumerate() {
            let child = [&module[..], &path[index..=index]].concat();
            // A `use` such as `anyhow::anyhow` would otherwise resolve through itself for ever.
            let used = self.modules[&module].uses.get(segment).filter(|used| used[0] != *segment);
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                _ if self.modules.contains_key(&child) => module = child,
                _ if let Some(used) = used.filter(|_| importer.starts_with(&module)) => {
                    return self.resolve(importer, &module, &[used, &path[index + 1..]].concat());
                }
                _ => return (index > 0).then_some(module),
            }
        }
        Some(module)
    }
}

/// Reads the rest of a path, which may branch as in `a::{b, c::d as e}`. Returns each whole path
/// with the name that it would have in a `use`.
fn read_paths(mut path: Path, tokens: &mut Tokens) -> Vec<(String, Path)> {
    loop {
        match tokens.peek().cloned() {
            Some(TokenTree::Ident(word)) if word == "self" && !path.is_empty() => {}
            Some(TokenTree::Ident(word)) => path.push(word.to_string()),
            Some(TokenTree::Group(branches)) if branches.delimiter() == Delimiter::Brace => {
                tokens.next();
                let (mut branches, mut paths) = (branches.stream().into_iter().peekable(), Vec::new());
                while branches.peek().is_some() {
                    paths.extend(read_paths(path.clone(), &mut branches));
                    branches.find(|token| token.to_string() == ",");
                }
                return paths;
            }
            _ => return vec![("*".to_owned(), path)],
        }
        tokens.next();
        if !(accept(tokens, ":") && accept(tokens, ":")) {
            let alias = accept(tokens, "as").then(|| tokens.peek().unwrap().to_string());
            return vec![(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path)];
        }
    }
}

/// Skips the item, statement or field that an attribute applies to.
fn skip_item(tokens: &mut Tokens) {
    // A comma ends a field, but in the header of an item it only separates generic arguments.
    let mut is_item = false;
    for token in tokens {
        match token.to_string().as_str() {
            "fn" | "impl" | "struct" | "enum" | "trait" | "type" | "const" | "static" | "let" => is_item = true,
            "," if is_item => {}
            text if text == "," || text == ";" || text.starts_with('{') => return,
            _ => {}
        }
    }
}

fn accept(tokens: &mut Tokens, text: &str) -> bool {
    tokens.next_if(|token| token.to_string().replace(' ', "") == text).is_some()
}
