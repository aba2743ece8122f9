//! `lapsedb index`.

use std::time::Duration;

use anyhow::Result;

use super::{
    connection::{Connection, call},
    exit::Exit,
    output::{Object, Output, Show},
};
use crate::proto::*;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create an index, and wait until it is built
    Create {
        container: String,
        index: String,
        /// Such as /status, /address/zip or '/tags/[]'; several make a composite index
        #[arg(required = true)]
        paths: Vec<String>,
        /// Keep two live items of a partition from having the same values
        #[arg(long)]
        unique: bool,
        /// Return at once, while it is built in the background
        #[arg(long)]
        no_wait: bool,
    },
    /// List a container's indexes
    List { container: String },
    /// Show an index and its state
    Show { container: String, index: String },
    /// Delete an index
    Delete { container: String, index: String },
}

impl Command {
    pub async fn run(self, connection: &Connection, output: Output) -> Result<()> {
        match self {
            Self::Create { container, index, paths, unique, no_wait } => {
                let request = CreateIndexRequest { container, index, paths, unique };
                let index = call!(connection.admin.create_index(request))?.index.unwrap_or_default();
                output.one(&if no_wait { index } else { built(connection, index).await? })
            }
            Self::List { container } => {
                let request = ListIndexesRequest { container };
                output.many(&call!(connection.admin.list_indexes(request))?.indexes)
            }
            Self::Show { container, index } => output.one(&get(connection, container, index).await?),
            Self::Delete { container, index } => {
                let request = DeleteIndexRequest { container, index };
                call!(connection.admin.delete_index(request))?;
                output.remark("The index is deleted.")
            }
        }
    }
}

async fn get(connection: &Connection, container: String, index: String) -> Result<Index> {
    let request = GetIndexRequest { container, index };
    Ok(call!(connection.admin.get_index(request))?.index.unwrap_or_default())
}

/// Waits until the index is ready, and fails if its build does.
pub async fn built(connection: &Connection, mut index: Index) -> Result<Index> {
    while index.state() == IndexState::Building {
        tokio::time::sleep(POLL_INTERVAL).await;
        index = get(connection, index.container, index.name).await?;
    }
    if index.state() == IndexState::Failed {
        let failure = index.failure;
        return Err(Exit::Refused.because(format!("the index failed: {failure}; delete it before you try again")));
    }
    Ok(index)
}

fn state(index: &Index) -> String {
    index.state().as_str_name().trim_start_matches("INDEX_STATE_").to_lowercase()
}

impl Show for Index {
    fn json(&self) -> String {
        Object::default()
            .with("name", &self.name)
            .with("container", &self.container)
            .with("paths", &self.paths)
            .with("unique", self.unique)
            .with("state", state(self))
            .with("failure", Some(&self.failure).filter(|failure| !failure.is_empty()))
            .end()
    }

    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("name", self.name.clone()),
            ("paths", self.paths.join(" ")),
            ("unique", if self.unique { "yes" } else { "no" }.into()),
            ("state", if self.failure.is_empty() { state(self) } else { format!("failed: {}", self.failure) }),
        ]
    }
}
