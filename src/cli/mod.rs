//! The command line.
//!
//! `serve`, `restore`, `check` and `token` work on this machine's files. Every other command is a client of
//! the gRPC API, through a [`connection`]. Results go to standard output by way of [`output`], and
//! all else to standard error. An error becomes a message and an exit code in [`exit`].

mod apply;
mod backup;
mod check;
mod connection;
mod container;
mod damage;
mod database;
mod draft;
mod exit;
mod export;
mod import;
mod index;
mod item;
mod output;
mod query;
mod restore;
mod serve;
mod subscription;
mod token;
mod ttl;
mod values;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, parser::ValueSource};

use self::{connection::Connection, exit::Exit, output::Output};

/// The commands that take no connection flags.
const LOCAL_COMMANDS: [&str; 5] = ["serve", "restore", "check", "token", "completions"];

/// JSON items with Cosmos DB's time-to-live rules, and a durable stream of their expirations
#[derive(Parser)]
#[command(name = "lapsedb", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    connection: connection::Options,

    /// Print JSON Lines on a terminal too
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::Arguments),
    #[command(flatten)]
    Client(ClientCommand),
    /// Fill an empty store from a backup, or add one of its containers to a store
    Restore(restore::Arguments),
    /// Verify a stopped data directory or a backup, and salvage what is left of a damaged one
    Check(check::Arguments),
    /// Manage the file of tokens that `serve --tokens` reads
    #[command(subcommand)]
    Token(token::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum ClientCommand {
    /// Manage containers
    #[command(subcommand)]
    Container(container::Command),
    /// Manage databases, which group containers
    #[command(subcommand)]
    Database(database::Command),
    /// Change a container's default time to live
    #[command(subcommand)]
    Ttl(ttl::Command),
    /// Make containers, indexes and subscriptions match a file
    Apply(apply::Arguments),
    /// Read and write items
    Item(item::Arguments),
    /// Run a SQL query over a container's live items
    Query(query::Arguments),
    /// Manage the indexes that speed up queries
    #[command(subcommand)]
    Index(index::Command),
    /// Print a container's expirations as they happen
    Watch(watch::Arguments),
    /// Manage and work on durable queues of expirations
    #[command(subcommand)]
    Subscription(subscription::Command),
    /// Write the items of JSON files, or of a Cosmos DB, DynamoDB or MongoDB export, with their deadlines
    Import(import::Arguments),
    /// Save a container's live items as JSON Lines
    Export(export::Arguments),
    /// Save a consistent snapshot of a running server, or of one container
    Backup(backup::Arguments),
}

/// Runs the program.
pub fn main() -> ExitCode {
    let Err(error) = run(&grammar().get_matches()) else { return ExitCode::SUCCESS };
    let exit = Exit::of(&error);
    if exit != Exit::PipeClosed {
        output::note(&exit::explain(&error));
    }
    ExitCode::from(exit as u8)
}

fn grammar() -> clap::Command {
    fn without_connection(command: clap::Command) -> clap::Command {
        let hide = |flag: clap::Arg| if connection::is_option(&flag) { flag.hide(true) } else { flag };
        command.mut_args(hide).mut_subcommands(without_connection)
    }
    let mut grammar = Arguments::command();
    grammar.build();
    grammar.mut_subcommands(|command| {
        if LOCAL_COMMANDS.contains(&command.get_name()) { without_connection(command) } else { command }
    })
}

fn run(matches: &ArgMatches) -> Result<()> {
    let Arguments { command, mut connection, json } = Arguments::from_arg_matches(matches)?;
    let typed = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    // If the flag were ignored, `restore --endpoint` would fill a local directory instead of that server.
    if let Some(name) = matches.subcommand_name().filter(|name| LOCAL_COMMANDS.contains(name))
        && let Some(flag) = Arguments::command()
            .get_arguments()
            .find(|flag| connection::is_option(flag) && typed(flag.get_id().as_str()))
    {
        let flag = flag.get_long().unwrap_or_default();
        return Err(Exit::Invalid.because(format!("`{name}` connects to no server, so it takes no --{flag}")));
    }
    // `--token` overrides `LAPSEDB_TOKEN_FILE`, and `--token-file` overrides `LAPSEDB_TOKEN`.
    match (typed("token"), typed("token_file")) {
        (true, false) => connection.token_file = None,
        (false, true) => connection.token = None,
        _ => {}
    }

    let output = Output::new(json);
    match command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Client(command) => block_on(async { command.run(&Connection::open(connection).await?, output).await }),
        Command::Restore(arguments) => {
            block_on(async { tokio::task::spawn_blocking(move || arguments.run(output)).await? })
        }
        Command::Check(arguments) => arguments.run(output),
        Command::Token(command) => command.run(output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lapsedb", &mut script);
            output::write(&script)
        }
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A thread may still be waiting for standard input.
    runtime.shutdown_background();
    outcome
}

impl ClientCommand {
    async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        match self {
            Self::Container(command) => command.run(connection, output).await,
            Self::Database(command) => command.run(connection, output).await,
            Self::Ttl(command) => command.run(connection, output).await,
            Self::Apply(arguments) => arguments.run(connection, output).await,
            Self::Item(arguments) => arguments.run(connection, output).await,
            Self::Index(command) => command.run(connection, output).await,
            Self::Query(arguments) => arguments.run(connection, output).await,
            Self::Watch(arguments) => arguments.run(connection, output).await,
            Self::Subscription(command) => command.run(connection, output).await,
            Self::Import(arguments) => arguments.run(connection, output).await,
            Self::Export(arguments) => arguments.run(connection, output).await,
            Self::Backup(arguments) => arguments.run(connection, output).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_and_the_server_share_no_variable() {
        let variables = |command: &clap::Command| -> Vec<_> {
            command.get_arguments().filter_map(|flag| flag.get_env().map(ToOwned::to_owned)).collect()
        };
        let grammar = Arguments::command();
        let (client, server) = (variables(&grammar), variables(grammar.find_subcommand("serve").unwrap()));
        assert_eq!(client.len(), grammar.get_arguments().filter(|flag| connection::is_option(flag)).count());
        assert!(client.iter().all(|variable| !server.contains(variable)));
        grammar.debug_assert();
    }
}
