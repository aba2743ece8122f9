//! The commands that move a whole container or store.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use super::Timer;
use crate::{
    process::{self, Process},
    systems::lapsedb::{Node, RESIDENT},
};

/// Runs programs in one directory. Their arguments are separated by spaces.
struct Shell<'a> {
    server: std::path::PathBuf,
    directory: &'a Path,
}

impl<'a> Shell<'a> {
    fn new(timer: &Timer, directory: &'a Path) -> Result<Self> {
        Ok(Self { server: std::path::absolute(&timer.trial.options.server)?, directory })
    }

    fn spawn(&self, program: &Path, arguments: &str) -> Result<Process> {
        let mut command = Command::new(program);
        command.current_dir(self.directory).args(arguments.split_whitespace());
        Process::spawn(command)
    }

    async fn run(&self, arguments: &str) -> Result<String> {
        self.spawn(&self.server, arguments)?.output().await
    }

    /// The number that the last line of JSON gives for `name`.
    async fn count(&self, arguments: &str, name: &str) -> Result<u64> {
        let output = self.run(arguments).await?;
        let mut reports = output.lines().rev().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        reports.find_map(|report| report[name].as_u64()).with_context(|| format!("no {name} in {output}"))
    }

    /// Makes a container, and returns the work of importing the export into it.
    async fn import(&self, flags: &str) -> Result<impl Future<Output = Result<u64>>> {
        self.run(&format!("container create imported {flags}")).await?;
        Ok(async move { self.count(&format!("import imported export {flags}"), "imported_count").await })
    }

    async fn export(&self, file: &str, flags: &str) -> Result<u64> {
        self.count(&format!("export {RESIDENT} {file} {flags}"), "item_count").await
    }
}

/// It leaves a backup of the resident items.
pub async fn transfers(timer: &mut Timer<'_, '_>, node: &Node, directory: &Path) -> Result<()> {
    let (shell, flags, items) = (Shell::new(timer, directory)?, format!("--endpoint {}", node.address), timer.items);
    // The restore counts what it holds.
    timer.time("`lapsedb backup`", async { shell.run(&format!("backup backup {flags}")).await.map(|_| items) }).await?;
    timer.time("`lapsedb export`", shell.export("export", &flags)).await?;
    timer.time("`lapsedb import`", shell.import(&flags).await?).await
}

pub async fn from_backup(timer: &mut Timer<'_, '_>, directory: &Path) -> Result<()> {
    let (shell, [address, http_address]) = (Shell::new(timer, directory)?, process::free_addresses()?);
    timer.time("`lapsedb restore`", shell.count("restore backup --data-dir restored", "item_count")).await?;
    timer.time("`lapsedb check` of a directory", shell.count("check restored", "item_count")).await?;

    let certificate = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out certificate -subj /CN=bench \
         -addext subjectAltName=IP:{} -addext basicConstraints=CA:FALSE",
        address.ip()
    );
    shell.spawn(&process::find("openssl")?, &certificate)?.output().await?;
    let token = shell.run("token create bench --tokens tokens --role read --role write --role admin").await?;
    let token = token.lines().find(|line| line.starts_with("lapse_")).context("no token was made")?;
    let flags = format!("--endpoint https://{address} --tls-ca certificate --token={token}");
    let serve = format!(
        "serve --listen {address} --http-listen {http_address} --data-dir restored --tokens tokens --tls-cert certificate --tls-key key"
    );
    let mut server = shell.spawn(&shell.server, &serve)?;
    server.ready(async || shell.run(&format!("container list {flags}")).await).await?;

    timer.time("`lapsedb export` with TLS and a token", shell.export("secure-export", &flags)).await?;
    timer.time("`lapsedb import` with TLS and a token", shell.import(&flags).await?).await
}
