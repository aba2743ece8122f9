//! The command line, against the real program.

mod access;
mod apply;
mod backup;
mod backup_parts;
mod check;
mod commands;
mod damage;
mod feed;
mod guide;
mod import_deadlines;
mod import_files;
mod indexes;
mod options;
mod pushes;
mod restore_clock;
mod subscriptions;
mod transfer;
mod watch;

use std::{
    io::{BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Child, ChildStdin, Command, Stdio},
    sync::{Arc, Mutex},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

/// Runs the program in a directory of its own, against one server.
pub struct Shell {
    endpoint: String,
    directory: TempDir,
}

impl Shell {
    pub fn new(endpoint: impl Into<String>) -> Self {
        Self { endpoint: endpoint.into(), directory: TempDir::new().unwrap() }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.directory.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Spaces part the words, and `~` stands for one within a word.
    fn command(&self, words: &str) -> Command {
        let mut command = lapsedb();
        command.args(words.split(' ').map(|word| word.replace('~', " ")));
        command.env("LAPSEDB_ENDPOINT", &self.endpoint).current_dir(self.directory.path());
        command
    }

    fn spawn(&self, words: &str) -> Job {
        Job::spawn(&mut self.command(words))
    }

    pub async fn run(&self, words: &str) -> Finished {
        self.spawn(words).finish().await
    }

    async fn feed(&self, words: &str, input: impl Into<Vec<u8>>) -> Finished {
        let mut job = self.spawn(words);
        let (mut stdin, input) = (job.stdin(), input.into());
        std::thread::spawn(move || stdin.write_all(&input));
        job.finish().await
    }

    /// The one object that a successful command prints.
    async fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.run(words).await.ok()).unwrap()
    }
}

async fn with_default(default: Option<i32>) -> (Node, Shell) {
    let node = Node::with_default(default).await;
    let shell = Shell::new(node.server.endpoint());
    (node, shell)
}

/// Killed when it is dropped.
struct Job {
    child: Child,
    stdout: Arc<Mutex<String>>,
    stderr: Arc<Mutex<String>>,
}

impl Job {
    fn spawn(command: &mut Command) -> Self {
        Self::adopt(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Collects from whichever pipes the child still has.
    fn adopt(mut child: Child) -> Self {
        fn collect(pipe: Option<impl Read + Send + 'static>) -> Arc<Mutex<String>> {
            let text = Arc::<Mutex<String>>::default();
            let (kept, lines) = (text.clone(), pipe.map(|pipe| BufReader::new(pipe).lines()).into_iter().flatten());
            std::thread::spawn(move || lines.for_each(|line| *kept.lock().unwrap() += &(line.unwrap() + "\n")));
            text
        }
        Self { stdout: collect(child.stdout.take()), stderr: collect(child.stderr.take()), child }
    }

    fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Waits for `text` on standard output or standard error.
    async fn says(&self, text: &str) {
        let has_said = || [&self.stdout, &self.stderr].iter().any(|said| said.lock().unwrap().contains(text));
        eventually(text, async || has_said().then_some(())).await;
    }

    async fn finish(mut self) -> Finished {
        drop(self.child.stdin.take());
        let status = eventually("the command to exit", async || {
            let is_read = Arc::strong_count(&self.stdout) == 1 && Arc::strong_count(&self.stderr) == 1;
            self.child.try_wait().unwrap().filter(|_| is_read)
        });
        let code = status.await.code();
        Finished { code, stdout: self.stdout.lock().unwrap().clone(), stderr: self.stderr.lock().unwrap().clone() }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    /// One property of each line.
    #[track_caller]
    fn column(self, name: &str) -> Vec<Value> {
        self.ok().lines().map(|line| line.parse::<Value>().unwrap()[name].take()).collect()
    }

    /// How many records an import stored, skipped as expired, skipped as superseded, and rejected.
    #[track_caller]
    fn counts(&self) -> [u64; 4] {
        let summary = self.stdout.parse::<Value>().unwrap_or_else(|_| panic!("{self:?}"));
        let names = ["imported", "skipped_expired", "skipped_superseded", "rejected"];
        let counts = names.map(|name| summary[format!("{name}_count")].as_u64().unwrap());
        assert_eq!(self.code, Some(if counts[3] == 0 { 0 } else { 8 }), "{self:?}");
        counts
    }

    #[track_caller]
    fn fails(self, code: i32, message: &str) -> Self {
        assert!(self.code == Some(code) && self.stderr.contains(message), "{self:?}");
        self
    }
}

/// What a parser would change: big and trailing digits, an exponent, an escape, and the order of keys.
const EXACT: &str = r#"{"z":9007199254740993,"id":"a","f":1.0,"e":1E2,"s":"\u00e9é""#;
